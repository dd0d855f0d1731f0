package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	lockRetry = 50 * time.Millisecond
	// dismissalFile, in the run directory, asks the running agent to let go of the node.
	dismissalFile = "uninstalling"
)

// Lock waits until no other process may write the node's files, calling waiting before each retry.
// It locks the run directory itself, which outlasts the deletion of anything in it.
func Lock(ctx context.Context, runDir string, waiting func()) (io.Closer, error) {
	if err := os.MkdirAll(runDir, 0o750); err != nil {
		return nil, writeError(runDir, err)
	}
	dir, err := os.Open(runDir)
	if err != nil {
		return nil, err
	}
	for {
		if err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return dir, nil
		}
		if errors.Is(err, unix.EWOULDBLOCK) {
			waiting()
			select {
			case <-time.After(lockRetry):
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", runDir, err)
	}
}

func dismiss(runDir string) error {
	return os.WriteFile(filepath.Join(runDir, dismissalFile), nil, 0o600)
}

func dismissed(runDir string) bool {
	_, err := os.Lstat(filepath.Join(runDir, dismissalFile))
	return err == nil
}

func withdrawDismissal(runDir string) { os.Remove(filepath.Join(runDir, dismissalFile)) }
