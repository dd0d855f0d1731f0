//go:build compat

package compat

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// plugin is the one program that does not use cobra, and so is built without the spy. Its variables
// are those of the CNI specification.
const plugin = "istio-cni"

// built holds the paths of the programs that this process has brought up to date.
var built = map[string]bool{}

// program builds cmd/NAME with testdata/spy.go added to its main package, and returns the binary.
// No file of the checkout changes, and every other package comes from Go's build cache.
func (c checkout) program(t *testing.T, name string) string {
	t.Helper()
	binary := c.path("bin", "compat", name)
	if built[binary] {
		return binary
	}
	// Without -checklinkname=0 the linker would refuse the spy's use of internal/testlog.
	args := []string{"build", "-ldflags=-s -w -checklinkname=0", "-o", binary}
	if name != plugin {
		spy := filepath.Join(testenv.RepoRoot(t), "test", "compat", "testdata", "spy.go")
		overlay, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{c.path("cmd", name, "spy.go"): spy}})
		must(t, err)
		file := filepath.Join(t.TempDir(), "overlay.json")
		must(t, os.WriteFile(file, overlay, 0o600))
		args = append(args, "-overlay", file)
	}
	c.run(t, "go", append(args, "./cmd/"+name)...)
	built[binary] = true
	return binary
}

// process is one run of a program that has the spy in it.
type process struct {
	*exec.Cmd
	spyLog string
}

// command prepares a run in dir, with none of the test's variables but PATH. It is killed when ctx ends.
func (c checkout) command(ctx context.Context, t *testing.T, dir string, args, env []string) process {
	t.Helper()
	log, err := os.CreateTemp(dir, "spy")
	must(t, err)
	must(t, log.Close())
	cmd := exec.CommandContext(ctx, c.program(t, args[0]), args[1:]...)
	cmd.Dir = dir
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "SPY_LOG=" + log.Name()}, env...)
	return process{Cmd: cmd, spyLog: log.Name()}
}

// ownVariables are those that the project's own code has looked up so far.
func (p process) ownVariables(t *testing.T) []string { return sortedSet(p.recorded(t, "own")) }

// allVariables adds those that its libraries have, since a library may take over a variable.
func (p process) allVariables(t *testing.T) []string {
	return append(p.ownVariables(t), p.recorded(t, "library")...)
}

// flagsSet lists the flags that had been given a value when the command ended.
func (p process) flagsSet(t *testing.T) []string { return p.recorded(t, "flag") }

func (p process) recorded(t *testing.T, kind string) (items []string) {
	t.Helper()
	log, err := os.ReadFile(p.spyLog)
	must(t, err)
	for _, line := range lines(string(log)) {
		if item, found := strings.CutPrefix(line, kind+" "); found {
			items = append(items, item)
		}
	}
	return items
}
