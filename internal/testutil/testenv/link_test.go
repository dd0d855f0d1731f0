package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// hack/test runs the programs that hack/link-once has kept, so a stale one would pass code that was never tested.
func TestAKeptTestProgramServesUntilItsCodeChanges(t *testing.T) {
	module, folder := t.TempDir(), t.TempDir()
	write := func(path, text string) {
		t.Helper()
		if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	printing := func(word string) {
		write(filepath.Join(module, "a_test.go"), "package a\nfunc init() { println(`"+word+"`) }\n")
	}
	wantRun := func(want string) (kept string) {
		t.Helper()
		toolexec := "'" + filepath.Join(RepoRoot(t), "hack", "link-once") + "' '" + folder + "'"
		cmd := exec.Command("go", "test", "-v", "-vet=off", "-count=1", "-toolexec", toolexec)
		cmd.Dir, cmd.Env = module, append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil || !strings.HasPrefix(string(out), want+"\n") {
			t.Fatalf("want %q from the test program, got %v:\n%s", want, err, out)
		}
		programs, _ := filepath.Glob(filepath.Join(folder, "*", "*")) // the pattern is well formed
		if len(programs) != 1 {
			t.Fatalf("the kept programs are %q, want one", programs)
		}
		return programs[0]
	}

	write(filepath.Join(module, "go.mod"), "module a\n")
	printing("first")
	write(wantRun("first"), "#!/bin/sh\necho kept\n")
	wantRun("kept")
	printing("second")
	wantRun("second")
}
