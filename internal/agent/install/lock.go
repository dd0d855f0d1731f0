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
	lockRetryInterval = 50 * time.Millisecond
	// uninstallRequestFile is created in the run directory by `install-cni uninstall`, to ask the running
	// agent to stop installing and release the lock.
	uninstallRequestFile = "uninstalling"
)

// Lock takes the lock that lets one process at a time write the node's files. While another process
// holds it, Lock calls waiting and retries. The lock is on the run directory itself, because a lock file
// could be deleted, and then two processes would each hold a lock of their own.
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
			case <-time.After(lockRetryInterval):
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", runDir, err)
	}
}

func requestUninstall(runDir string) error {
	return os.WriteFile(filepath.Join(runDir, uninstallRequestFile), nil, 0o600)
}

func uninstallRequested(runDir string) bool {
	_, err := os.Lstat(filepath.Join(runDir, uninstallRequestFile))
	return err == nil
}

func clearUninstallRequest(runDir string) { os.Remove(filepath.Join(runDir, uninstallRequestFile)) }
