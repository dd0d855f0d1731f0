package iptables

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const (
	// maxOutput keeps what a failed program printed short enough for a pod's Event.
	maxOutput = 1000
	// pipeGrace bounds the wait for a killed program's pipes, which a wrapper script's child may hold open.
	pipeGrace = time.Second
)

// run runs a program on some input, in the calling thread's namespaces. If it fails, the error has what it printed.
//
// The input must be a pipe. SELinux lets iptables use the pipes of the runtime that started the plugin,
// but not its other files. The kernel replaces those with /dev/null, on which iptables-restore succeeds.
func run(ctx context.Context, argv, env []string, input []byte) error {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env, cmd.Stdin, cmd.WaitDelay = env, bytes.NewReader(input), pipeGrace
	output, err := cmd.CombinedOutput()
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		err = fmt.Errorf("%w (%w)", ctx.Err(), err)
	}
	if words := strings.Fields(string(output[:min(len(output), maxOutput)])); len(words) > 0 {
		err = fmt.Errorf("%w: %s", err, strings.Join(words, " "))
	}
	return fmt.Errorf("%s: %w", argv[0], err)
}
