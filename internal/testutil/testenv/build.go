package testenv

import (
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Build compiles cmd/NAME, or the package at a path such as ./hack/demo, once per test process, and
// returns the static binary.
func Build(t testing.TB, name string) string {
	t.Helper()
	pkg := name
	if !strings.Contains(name, "/") {
		pkg = "./cmd/" + name
	}
	binary := filepath.Join(RepoRoot(t), "bin", "test", filepath.Base(name))
	Make(t, binary, "go", "build", "-ldflags=-s -w", "-o", binary, pkg)
	return binary
}

var builds sync.Map // file -> func() ([]byte, error)

// Make runs the command that builds a file, in the checkout and once per test process.
func Make(t testing.TB, file string, command ...string) {
	t.Helper()
	root := RepoRoot(t)
	build, _ := builds.LoadOrStore(file, sync.OnceValues(func() ([]byte, error) {
		mark := builtMark(file)
		if _, err := os.Stat(mark); err == nil {
			return nil, nil
		}
		// The lock keeps test processes from writing to one path at once.
		cmd := exec.Command("flock", append([]string{filepath.Join(root, "Makefile")}, command...)...)
		cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
		out, err := cmd.CombinedOutput()
		if err == nil && mark != "" {
			_ = os.WriteFile(mark, nil, 0o600) // without it, the next process only builds again
		}
		return out, err
	}))
	if out, err := build.(func() ([]byte, error))(); err != nil {
		t.Fatalf("build %s: %v\n%s", file, err, out)
	}
}

// builtMark names the file that tells the other test processes of this run of hack/test that a file is up to date,
// which takes the go command most of a second to find out. It is empty outside hack/test.
func builtMark(file string) string {
	marks := os.Getenv("ISTIO_CNI_BUILT")
	if marks == "" {
		return ""
	}
	return filepath.Join(marks, url.PathEscape(file))
}
