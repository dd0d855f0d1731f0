// Package testenv finds, builds and runs the programs that tests need. If the machine lacks something,
// the test is skipped, except under CI, where it fails.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// packageDir is where go test starts a package's tests, some of which then leave it.
var packageDir, _ = os.Getwd()

// Skip skips the test because this machine lacks something. hack/test lists the reasons at its end, so write
// one as "needs THING; REMEDY".
func Skip(t testing.TB, reason string) {
	t.Helper()
	if ci := os.Getenv("CI"); ci != "" && ci != "false" {
		t.Fatalf("nothing is skipped under CI: %s", reason)
	}
	if path := os.Getenv("ISTIO_CNI_SKIP_LOG"); path != "" {
		if log, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
			_, _ = fmt.Fprintf(log, "%s\t%s\n", strings.Join(strings.Fields(reason), " "), packageDir) // the skip below reports it too
			log.Close()
		}
	}
	t.Skip("SKIPPED: " + reason)
}

// Root skips the test unless it runs as a root that may make namespaces, which an ordinary container's may not.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Skip(t, `needs root, to make namespaces; run: sudo env "PATH=$PATH" make test`)
	} else if !mayMakeNamespaces() {
		Skip(t, "needs CAP_SYS_ADMIN and CAP_NET_ADMIN, to make namespaces; use a virtual machine or a privileged container")
	}
}

func mayMakeNamespaces() bool {
	const netAdmin, sysAdmin = 1 << 12, 1 << 21
	// /proc/self tells of the main thread, which keeps whatever a test that ran on it did to its capabilities.
	status, _ := os.ReadFile("/proc/thread-self/status") // with no /proc there are no namespaces either
	_, rest, _ := strings.Cut(string(status), "\nCapEff:")
	var held uint64
	_, err := fmt.Sscanf(rest, "%x", &held)
	return err == nil && held&netAdmin != 0 && held&sysAdmin != 0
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
	Skip(t, "needs the program "+name+"; hack/deps installs it, or you can put it on PATH")
	return ""
}

// BriefEnv returns these variables as the whole environment of helm, kubectl or promtool. They end too soon for
// collecting garbage, or for starting more threads, to be worth its time.
func BriefEnv(variables ...string) []string { return append(variables, "GOGC=off", "GOMAXPROCS=1") }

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
