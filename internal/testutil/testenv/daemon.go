package testenv

import (
	"bytes"
	"os/exec"
	"runtime"
	"slices"
	"testing"
)

// Start starts a command that is killed when the test ends, or when this process does, so that a test that
// panics leaves nothing running. It is not in any namespace that the caller's thread has entered.
func Start(t testing.TB, cmd *exec.Cmd) {
	t.Helper()
	setpriv := Program(t, "setpriv")
	cmd.Path, cmd.Args = setpriv, slices.Concat([]string{setpriv, "--pdeathsig", "KILL", cmd.Path}, cmd.Args[1:])
	release, err := OnKeptThread(cmd.Start)
	if err != nil {
		release()
		t.Fatalf("start %s: %v", cmd, err)
	}
	t.Cleanup(func() {
		_, _ = cmd.Process.Kill(), cmd.Wait() // the test may have ended it, and if not it says that it was killed
		release()
	})
}

// OnKeptThread calls start on a thread that nothing else uses until release is called.
//
// The kernel sends a parent's death signal when the thread that forked ends, and Go ends whichever thread a
// goroutine leaves locked. So a program forked on an ordinary thread can be killed by any other test.
func OnKeptThread(start func() error) (release func(), err error) {
	started, released := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started <- start()
		<-released
	}()
	return func() { close(released) }, <-started
}

// Daemon runs a program, found as Program finds it, until the test ends. If the test fails, the end of
// the program's output is logged.
func Daemon(t testing.TB, name string, args ...string) {
	t.Helper()
	cmd := exec.Command(Program(t, name), args...)
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the last output of %s:\n%s", name, output.Bytes()[max(0, output.Len()-4000):])
		}
	})
	Start(t, cmd)
}
