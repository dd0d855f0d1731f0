package install

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// writerPollInterval is the pause before each check for writers. The first pause gives a program that
	// looked the file up by name, just before we swapped it out, the time to open it.
	writerPollInterval = 10 * time.Millisecond
	// writerPolls is how many checks are made before we stop waiting for the writer to close the file.
	writerPolls = 25
)

// errConcurrentWrite means that the file's owner wrote it after we read it. The owner's write
// stands and ours does not, so the caller should read the file again and retry.
var errConcurrentWrite = errors.New("the file's owner is writing it too")

// fileState is a file's content, mode and owner at one moment. Two can be compared with ==.
type fileState struct {
	data     string
	mode     fs.FileMode
	uid, gid int
}

func readFileState(path string) (fileState, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return fileState{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	v := fileState{mode: info.Mode(), uid: int(stat.Uid), gid: int(stat.Gid)}
	if !info.Mode().IsRegular() {
		return v, nil
	}
	data, err := os.ReadFile(path)
	v.data = string(data)
	return v, err
}

// editOthersFile changes another program's file from before to after, keeping its mode, owner and attributes.
// The file's owner takes no lock, so checking and then renaming could overwrite a write made in between.
// Instead we swap our file in atomically, and then check that what came out is what we had read.
func editOthersFile(path string, before, after []byte) error {
	old, err := readFileState(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && old.data != string(before) {
		return errConcurrentWrite
	} else if err != nil {
		return err
	}
	var chownErr error
	temp, err := writeTemp(path, bytes.NewReader(after), old.mode, func(f *os.File) error {
		copyAttributes(path, f)
		chownErr = f.Chown(old.uid, old.gid)
		return chownErr
	})
	if chownErr != nil {
		return overwrite(path, before, after)
	} else if err != nil {
		return writeError(path, err)
	}
	defer os.Remove(temp)
	if err := swapIn(temp, path, old); err != nil {
		return err
	}
	return syncDir(path)
}

// swapIn exchanges temp with path, provided that path is still in the expected state. If the file that
// comes out differs, its owner wrote it after we read it, so swapIn exchanges the two again and returns
// errConcurrentWrite. An exchange, unlike a copy, restores the very inode that the owner may have open.
func swapIn(temp, path string, expected fileState) error {
	placed, err := readFileState(temp)
	if err != nil {
		return err
	}
	for outcome := error(nil); ; outcome = errConcurrentWrite {
		switch err := unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE); {
		case errors.Is(err, unix.ENOENT):
			return errConcurrentWrite
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOSYS):
			return renameIfUnchanged(temp, path, expected)
		case err != nil:
			return writeError(path, err)
		}
		waitForWriters(temp)
		displaced, err := readFileState(temp)
		if err != nil {
			return err
		}
		if displaced == expected {
			return outcome
		}
		if now, err := readFileState(path); err != nil || now != placed {
			return errConcurrentWrite // the owner has written once more, so what we displaced is out of date too
		}
		expected, placed = placed, displaced
	}
}

// renameIfUnchanged is the best that a file system without RENAME_EXCHANGE allows.
func renameIfUnchanged(temp, path string, expected fileState) error {
	if now, err := readFileState(path); err != nil || now != expected {
		return errConcurrentWrite
	}
	if err := os.Rename(temp, path); err != nil {
		return writeError(path, err)
	}
	return nil
}

// waitForWriters waits, for a bounded time, until nobody has the file open for writing. It finds that
// out by asking for a read lease, which the kernel refuses while there is a writer.
func waitForWriters(path string) {
	for range writerPolls {
		time.Sleep(writerPollInterval)
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return
		}
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
		unix.Close(fd)
		if !errors.Is(err, unix.EAGAIN) {
			return
		}
	}
}

// overwrite edits in place, the only way to keep a file's owner without CAP_CHOWN, which Istio's chart
// does not grant. The space is allocated first, so that a full disk changes nothing.
func overwrite(path string, before, after []byte) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return writeError(path, err)
	}
	defer f.Close()
	if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(after))); err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return writeError(path, err)
	}
	if now, err := io.ReadAll(f); err != nil || !bytes.Equal(now, before) {
		return errConcurrentWrite
	}
	// Padded with spaces, the file is valid JSON before it is cut to length as well as after.
	padded := string(after) + strings.Repeat(" ", max(0, len(before)-len(after)))
	if _, err := f.WriteAt([]byte(padded), 0); err != nil {
		return err
	}
	return errors.Join(f.Truncate(int64(len(after))), f.Sync())
}

// copyAttributes copies extended attributes, such as an SELinux label or an ACL. Where that is not
// permitted, the new file keeps the directory's defaults.
func copyAttributes(from string, to *os.File) {
	names, value := make([]byte, 4096), make([]byte, 4096)
	n, err := unix.Listxattr(from, names)
	if err != nil {
		return
	}
	for name := range strings.SplitSeq(string(names[:n]), "\x00") {
		if n, err := unix.Getxattr(from, name, value); err == nil {
			_ = unix.Fsetxattr(int(to.Fd()), name, value[:n], 0)
		}
	}
}
