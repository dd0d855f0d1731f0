package testenv

import (
	"bufio"
	"fmt"
	"os/exec"
	"runtime"
	"sync"
	"testing"
)

func TestAStartedProgramOutlivesOtherTestsThreads(t *testing.T) {
	cat := exec.Command("cat")
	stdin, _ := cat.StdinPipe() // these fail only after Start
	stdout, _ := cat.StdoutPipe()
	Start(t, cat)
	answers := bufio.NewReader(stdout)
	for round := range 200 {
		fmt.Fprintln(stdin, "still there?")
		if _, err := answers.ReadString('\n'); err != nil {
			t.Fatalf("the program was gone once %d threads had ended: %v", round, err)
		}
		var ended sync.WaitGroup
		ended.Go(runtime.LockOSThread)
		ended.Wait()
	}
}

func TestAStartedProgramEndsWithItsTest(t *testing.T) {
	sleep := exec.Command("sleep", "60")
	Program(t, "setpriv") // so that the skip is this test's too
	t.Run("start", func(t *testing.T) { Start(t, sleep) })
	if got := sleep.ProcessState.String(); got != "signal: killed" {
		t.Errorf("the program's state is %s", got)
	}
}
