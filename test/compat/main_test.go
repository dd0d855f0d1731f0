//go:build compat

// Package compat checks that the working tree still offers what the last release does. `make compat` runs it.
//
// It keeps no list of flags, variables, values or metrics. Each test asks the release and the working
// tree the same question, through their programs and charts, and fails if the working tree's answer
// lacks something that the release's has. Additions always pass. Upgrades are tested in test/e2e.
package compat

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testrelease"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

// checkout is one of the two versions of the project that are compared.
type checkout struct {
	name string
	dir  string
}

func checkouts(t *testing.T) (release, tree checkout) {
	t.Helper()
	return checkout{"release", testrelease.Source(t)}, checkout{"working-tree", testenv.RepoRoot(t)}
}

func (c checkout) path(parts ...string) string {
	return filepath.Join(append([]string{c.dir}, parts...)...)
}

// run runs a build tool at the top of the checkout, and returns its standard output.
func (c checkout) run(t *testing.T, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir = c.dir
	// The release's folder has no history for Go to stamp a program with.
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS="+os.Getenv("GOFLAGS")+" -buildvcs=false")
	return output(t, cmd)
}

// output runs a command that must succeed, and returns its standard output.
func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

// expectKept fails the test for each item that the release has and the working tree has not.
func expectKept(t *testing.T, what string, released, current []string) {
	t.Helper()
	if len(released) == 0 {
		t.Fatalf("the release shows no %s, so this test would pass whatever was removed; fix how it finds them", what)
	}
	if lost := missing(released, current); len(lost) > 0 {
		t.Errorf("the working tree lacks these %s of the last release; put them back, because users depend on them:\n  %s",
			what, strings.Join(lost, "\n  "))
	}
	t.Logf("checked %d %s", len(released), what)
}

func missing(wanted, present []string) []string {
	return slices.DeleteFunc(slices.Clone(wanted), func(item string) bool { return slices.Contains(present, item) })
}

func sortedSet(items []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(items)))
}

func lines(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}

// eventually calls try until it returns nil, and fails the test with its last error if it never does.
func eventually(t *testing.T, what string, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		err := try()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited a minute for %s: %v", what, err)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
