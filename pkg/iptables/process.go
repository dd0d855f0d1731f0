package iptables

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// run runs a program on some input, and returns what it printed as the error if it fails. os/exec
// would first fork once to probe the kernel, and then start three goroutines, all on the ADD path.
func run(ctx context.Context, argv, env []string, input []byte) error {
	stdin, err := memoryFile(input)
	if err != nil {
		return err
	}
	defer stdin.Close()
	output, err := memoryFile(nil)
	if err != nil {
		return err
	}
	defer output.Close()
	pid, err := syscall.ForkExec(argv[0], argv, &syscall.ProcAttr{Env: env, Files: []uintptr{stdin.Fd(), output.Fd(), output.Fd()}})
	if err != nil {
		return fmt.Errorf("start %s: %w", argv[0], err)
	}
	status, err := wait(ctx, pid)
	if err == nil && status.ExitStatus() == 0 {
		return nil
	}
	if err == nil && status.Signaled() {
		err = errors.Join(ctx.Err(), errors.New(status.Signal().String()))
	} else if err == nil {
		err = fmt.Errorf("exit status %d", status.ExitStatus())
	}
	const most = 1000 // it has to fit in a pod's Event
	text, _ := io.ReadAll(io.NewSectionReader(output, 0, most))
	return fmt.Errorf("%s: %w: %s", argv[0], err, strings.Join(strings.Fields(string(text)), " "))
}

func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("iptables", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a file in memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "iptables")
	if _, err := file.WriteAt(content, 0); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// wait kills the process if ctx ends first. It is reaped only afterwards, so its ID is still its own.
func wait(ctx context.Context, pid int) (status unix.WaitStatus, err error) {
	killed := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		_ = unix.Kill(pid, unix.SIGKILL) // it may have just exited
		close(killed)
	})
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil)
	}
	if !spare() {
		<-killed
	}
	if err == nil {
		_, err = unix.Wait4(pid, &status, 0, nil)
	}
	return status, err
}
