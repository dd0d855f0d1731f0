package testenv

import (
	"bytes"
	"os/exec"
	"runtime"
	"testing"
)

// Daemon runs a program, found as Program finds it, until the test ends. If the test fails, the end of
// the program's output is logged.
func Daemon(t testing.TB, name string, args ...string) {
	t.Helper()
	// setpriv ties the program to this process, so that a test that panics leaves nothing running.
	cmd := exec.Command(Program(t, "setpriv"), append([]string{"--pdeathsig", "KILL", Program(t, name)}, args...)...)
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The kernel sends the signal when the thread that forked ends, so keep that thread meanwhile.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		started <- cmd.Start()
		_ = cmd.Wait() // always an error, since the program is killed
	}()
	if err := <-started; err != nil {
		t.Fatalf("start %s: %v", name, err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // fails only if it has exited already
		<-exited
		if t.Failed() {
			t.Logf("the last output of %s:\n%s", name, output.Bytes()[max(0, output.Len()-4000):])
		}
	})
}
