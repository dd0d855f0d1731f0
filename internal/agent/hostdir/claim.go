package hostdir

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Claim marks a directory as the one that this process uses, until the file is closed or the process ends.
// Another container can then tell whether its own mount leads to the same directory, whatever the paths.
//
// The mark is a shared record lock. It writes nothing and can block nobody: the lock that would conflict
// with it needs a descriptor that is open for writing, and a directory cannot have one.
func Claim(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(dir.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}); err != nil {
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}

// Claimed reports whether a directory has a Claim.
func Claimed(path string) bool {
	dir, err := os.Open(path)
	if err != nil {
		return false
	}
	defer dir.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	return unix.FcntlFlock(dir.Fd(), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}
