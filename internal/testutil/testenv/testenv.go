// Package testenv finds, builds and runs the programs that tests need. If the machine lacks something,
// the test is skipped, except under CI, where it fails.
package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Skip skips the test because this machine lacks something. hack/test lists the reasons at its end.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if ci := os.Getenv("CI"); ci != "" && ci != "false" {
		t.Fatalf("nothing is skipped under CI: %s", reason)
	}
	if path := os.Getenv("ISTIO_CNI_SKIP_LOG"); path != "" {
		if log, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
			_, _ = log.WriteString(reason + "\n") // the skip below reports it too
			log.Close()
		}
	}
	t.Skip("SKIPPED: " + reason)
}

// Root skips the test unless it runs as root.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Skip(t, "needs root, to make namespaces")
	}
}

// ToolsDir is where hack/deps puts the programs that the system does not package.
func ToolsDir() string {
	if dir := os.Getenv("ISTIO_CNI_TOOLS"); dir != "" {
		return dir
	}
	cache, _ := os.UserCacheDir() // with no home there are no tools, which Program reports
	return filepath.Join(cache, "istio-cni", "tools")
}

// Program returns the path of a program in the tools folder, on PATH, or in the sbin folders.
func Program(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{filepath.Join(ToolsDir(), "k8s", "bin", name), name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Skip(t, "needs the program "+name+"; hack/deps installs it")
	return ""
}

var repoRoot = sync.OnceValues(func() (string, error) {
	out, err := exec.Command("go", "env", "GOMOD").Output()
	return filepath.Dir(strings.TrimSpace(string(out))), err
})

// RepoRoot is the top of the checkout.
func RepoRoot(t testing.TB) string {
	t.Helper()
	root, err := repoRoot()
	if err != nil {
		t.Fatalf("find the checkout: %v", err)
	}
	return root
}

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
		// The lock keeps test processes from writing to one path at once.
		cmd := exec.Command("flock", append([]string{filepath.Join(root, "Makefile")}, command...)...)
		cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
		return cmd.CombinedOutput()
	}))
	if out, err := build.(func() ([]byte, error))(); err != nil {
		t.Fatalf("build %s: %v\n%s", file, err, out)
	}
}
