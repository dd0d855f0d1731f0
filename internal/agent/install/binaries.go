package install

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// fingerprint is cheap to read and changes whenever a file does. It saves hashing an installed program,
// or parsing a configuration, again on every Sync.
type fingerprint struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

func fingerprintOf(path string) (fingerprint, bool) {
	var s unix.Stat_t
	err := unix.Stat(path, &s)
	return fingerprint{s.Ino, s.Size, s.Ctim}, err == nil
}

// programs lists the files in SourceDir, which must include the plugin.
func (c Config) programs() ([]string, error) {
	listing, err := os.ReadDir(c.SourceDir)
	var names []string
	for _, item := range listing {
		if !item.IsDir() {
			names = append(names, item.Name())
		}
	}
	if err == nil && !slices.Contains(names, netconf.Type) {
		err = fmt.Errorf("%s has no %s", c.SourceDir, netconf.Type)
	}
	if err != nil {
		return nil, remedy.Wrap(fmt.Errorf("find the plugin to install: %w", err),
			"run the install-cni image, with nothing mounted over that directory")
	}
	return names, nil
}

// syncBinaries copies each of the image's programs to the node, unless the node has the same one.
func (in *Installer) syncBinaries() error {
	names, err := in.config.programs()
	errs := []error{err}
	for _, name := range names {
		errs = append(errs, in.syncProgram(name, name))
	}
	return errors.Join(errs...)
}

// syncProgram installs one of the image's programs under a name.
func (in *Installer) syncProgram(imageName, name string) error {
	source, target := filepath.Join(in.config.SourceDir, imageName), filepath.Join(in.config.BinDir, name)
	now, exists := fingerprintOf(target)
	if exists && now == in.verified[name] {
		return nil
	}
	if exists && SameProgram(source, target) {
		in.verified[name] = now
		return nil
	}
	if err := copyProgram(source, target); err != nil {
		return err
	}
	in.wrote("installed", filepath.Join(in.config.HostBinDir, name))
	return nil
}

// canRun reports whether the node has a program of that name, be it of another release.
func (c Config) canRun(name string) bool {
	info, err := os.Stat(filepath.Join(c.BinDir, name))
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o100 != 0 && info.Size() > 0
}

func copyProgram(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	info, err := from.Stat()
	if err != nil {
		return err
	}
	return replace(target, from, info.Mode())
}

// SameProgram reports whether two files have the same content and mode.
func SameProgram(a, b string) bool {
	x, y := digest(a), digest(b)
	return x != nil && bytes.Equal(x, y)
}

// digest returns a file's mode and the hash of its content, or nil if it cannot be read.
func digest(path string) []byte {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, f); err != nil {
		return nil
	}
	return sum.Sum([]byte(info.Mode().String()))
}
