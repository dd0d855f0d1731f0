package install

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// tempName matches the files that writeTemp makes. Runtimes ignore their extension, which also tells
// them apart from the temporary files of the directory's other writers.
var tempName = regexp.MustCompile(`\.tmp\.\d+\.istio-cni$`)

// writeTemp writes a complete, synced file beside path, and returns its name. If prepare is not nil, it
// is called on the file before the sync.
func writeTemp(path string, content io.Reader, mode fs.FileMode, prepare func(*os.File) error) (string, error) {
	temp, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".tmp.*.istio-cni")
	if err != nil {
		return "", err
	}
	_, err = io.Copy(temp, content)
	if err == nil {
		err = temp.Chmod(mode)
	}
	if err == nil && prepare != nil {
		err = prepare(temp)
	}
	if err == nil {
		err = temp.Sync()
	}
	if err = errors.Join(err, temp.Close()); err != nil {
		os.Remove(temp.Name())
		return "", err
	}
	return temp.Name(), nil
}

// replace makes path hold content, whole or not at all, even across a power cut.
func replace(path string, content io.Reader, mode fs.FileMode) error {
	temp, err := writeTemp(path, content, mode, nil)
	if err != nil {
		return writeError(path, err)
	}
	if err := os.Rename(temp, path); err != nil {
		os.Remove(temp)
		return writeError(path, err)
	}
	return syncDir(path)
}

// holds reports whether path has this content and mode.
func holds(path string, content []byte, mode fs.FileMode) bool {
	info, err := os.Stat(path)
	if err != nil || info.Mode() != mode {
		return false
	}
	data, err := os.ReadFile(path)
	return err == nil && bytes.Equal(data, content)
}

// remove deletes a file, and reports whether there was one.
func remove(path string) (bool, error) {
	// On a read-only disk, unlink fails before it looks for the name.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, writeError(path, err)
	}
	return true, syncDir(path)
}

func syncDir(path string) error {
	dir, err := os.Open(filepath.Dir(path))
	if err == nil {
		err = errors.Join(dir.Sync(), dir.Close())
	}
	if err != nil && !errors.Is(err, unix.EINVAL) { // some file systems cannot sync a directory
		return fmt.Errorf("sync the directory of %s: %w", path, err)
	}
	return nil
}

// removeTempFiles deletes the temporary files of a killed agent, ours or Istio's.
func removeTempFiles(c Config) {
	leftByIstio := regexp.MustCompile(`^istio-cni(-kubeconfig)?\.tmp\.\d+$`)
	dirs := []string{c.BinDir, c.ConfDir, c.Entry.RunDir}
	listing, _ := os.ReadDir(c.ConfDir)
	for _, item := range listing {
		if item.IsDir() { // it may hold a drop-in, or a link's target
			dirs = append(dirs, filepath.Join(c.ConfDir, item.Name()))
		}
	}
	for _, dir := range dirs {
		files, _ := os.ReadDir(dir) // the stage that needs the directory reports on it
		for _, f := range files {
			if tempName.MatchString(f.Name()) || leftByIstio.MatchString(f.Name()) {
				os.Remove(filepath.Join(dir, f.Name()))
			}
		}
	}
}

// writeError describes a failed write, with a remedy where one is known. It leaves out the temporary
// file's random name, so that a fault that persists gives the same message each time and is logged once.
func writeError(path string, err error) error {
	var errno syscall.Errno
	if !errors.As(err, &errno) {
		return fmt.Errorf("write %s: %w", path, err)
	}
	cause := fmt.Errorf("write %s: %w (nothing was changed)", path, errno)
	advice, known := map[syscall.Errno]string{
		unix.ENOSPC: "free some space on the node's disk",
		unix.EDQUOT: "free some space on the node's disk",
		unix.EROFS:  "mount it writable, or set cniBinDir, cniConfDir or platform to where this node keeps its CNI files",
		unix.EACCES: "run as root with DAC_OVERRIDE, and on an SELinux node set seLinuxOptions.type=spc_t",
		unix.ENOENT: "mount the node's directory there, or restart this pod if the directory was replaced",
	}[errno]
	if !known {
		return cause
	}
	return &remedy.Error{Cause: cause, Remedy: advice}
}
