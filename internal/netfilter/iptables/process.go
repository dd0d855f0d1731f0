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

// process is a running program.
type process struct {
	cmd    *exec.Cmd
	output bytes.Buffer
}

// start starts a program on some input, in the calling thread's namespaces.
//
// The input must be a pipe. SELinux lets iptables use the pipes of the runtime that started the plugin,
// but not its other files. The kernel replaces those with /dev/null, on which iptables-restore succeeds.
func start(ctx context.Context, argv, env []string, input []byte) (*process, error) {
	p := &process{cmd: exec.CommandContext(ctx, argv[0], argv[1:]...)}
	p.cmd.Env, p.cmd.Stdin, p.cmd.WaitDelay = env, bytes.NewReader(input), pipeGrace
	p.cmd.Stdout, p.cmd.Stderr = &p.output, &p.output
	return p, p.explain(ctx, p.cmd.Start())
}

// wait waits for the program to end. If it failed, the error has what it printed.
func (p *process) wait(ctx context.Context) error { return p.explain(ctx, p.cmd.Wait()) }

func (p *process) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		err = fmt.Errorf("%w (%w)", ctx.Err(), err)
	}
	if words := strings.Fields(string(p.output.Next(maxOutput))); len(words) > 0 {
		err = fmt.Errorf("%w: %s", err, strings.Join(words, " "))
	}
	return fmt.Errorf("%s: %w", p.cmd.Args[0], err)
}
