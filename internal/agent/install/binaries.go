package install

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// stamp changes whenever a file does, so a program that was compared once is not read again.
type stamp struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

func stampOf(path string) (stamp, bool) {
	var s unix.Stat_t
	err := unix.Stat(path, &s)
	return stamp{s.Ino, s.Size, s.Ctim}, err == nil
}

// programs lists what the image ships.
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

func (in *Installer) syncBinaries() error {
	names, err := in.config.programs()
	if err != nil {
		return err
	}
	for _, name := range names {
		source, target := filepath.Join(in.config.SourceDir, name), filepath.Join(in.config.BinDir, name)
		now, exists := stampOf(target)
		if exists && now == in.verified[name] {
			continue
		}
		if exists && SameProgram(source, target) {
			in.verified[name] = now
			continue
		}
		if err := copyProgram(source, target); err != nil {
			return err
		}
		in.wrote("installed", filepath.Join(in.config.HostBinDir, name))
	}
	return nil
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

// digest is nil for a file that cannot be read.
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
