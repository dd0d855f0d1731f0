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
	// settleStep lets a writer that found a file by name, just before we displaced it, open it.
	settleStep = 10 * time.Millisecond
	// settleSteps bounds the wait for it to finish.
	settleSteps = 25
)

// errOvertaken means that the file's owner wrote it after we read it. Its write stands and ours does not.
var errOvertaken = errors.New("the file's owner is writing it too")

// version is a file at one moment.
type version struct {
	data     string
	mode     fs.FileMode
	uid, gid int
}

func readVersion(path string) (version, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return version{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	v := version{mode: info.Mode(), uid: int(stat.Uid), gid: int(stat.Gid)}
	if !info.Mode().IsRegular() {
		return v, nil
	}
	data, err := os.ReadFile(path)
	v.data = string(data)
	return v, err
}

// edit changes another program's file from before to after, keeping its mode, owner and attributes.
// The owner takes no lock, so we write and then look at what we displaced.
func edit(path string, before, after []byte) error {
	old, err := readVersion(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && old.data != string(before) {
		return errOvertaken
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

// swapIn puts temp at path if path is still the expected version. What comes out instead is newer than
// what went in, so it goes back, as the same inode in case its writer has it open.
func swapIn(temp, path string, expected version) error {
	placed, err := readVersion(temp)
	if err != nil {
		return err
	}
	for outcome := error(nil); ; outcome = errOvertaken {
		switch err := unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE); {
		case errors.Is(err, unix.ENOENT):
			return errOvertaken
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOSYS):
			return renameIfUnchanged(temp, path, expected)
		case err != nil:
			return writeError(path, err)
		}
		settle(temp)
		displaced, err := readVersion(temp)
		if err != nil {
			return err
		}
		if displaced == expected {
			return outcome
		}
		if now, err := readVersion(path); err != nil || now != placed {
			return errOvertaken // the owner has written once more, so what we displaced is out of date too
		}
		expected, placed = placed, displaced
	}
}

// renameIfUnchanged is the best that a file system without RENAME_EXCHANGE allows.
func renameIfUnchanged(temp, path string, expected version) error {
	if now, err := readVersion(path); err != nil || now != expected {
		return errOvertaken
	}
	if err := os.Rename(temp, path); err != nil {
		return writeError(path, err)
	}
	return nil
}

// settle waits until nobody has the file open for writing, which is when the kernel grants a read lease.
func settle(path string) {
	for range settleSteps {
		time.Sleep(settleStep)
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
// does not grant. The space is claimed first, so that a full disk changes nothing.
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
		return errOvertaken
	}
	// Padded with spaces, the file is valid JSON before it is cut to length as well as after.
	padded := string(after) + strings.Repeat(" ", max(0, len(before)-len(after)))
	if _, err := f.WriteAt([]byte(padded), 0); err != nil {
		return err
	}
	return errors.Join(f.Truncate(int64(len(after))), f.Sync())
}

// copyAttributes carries over an SELinux label or an ACL. Where it may not, the directory's default applies.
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
