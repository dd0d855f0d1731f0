package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// cacheLife bounds how far an image lags behind the distribution's security fixes.
const cacheLife = 24 * time.Hour

// Packages is the unpacked content of some Debian packages.
type Packages struct {
	files Layer
	// control maps each package's name to its control file.
	control map[string][]byte
}

// Download fetches packages for an architecture from the sources that this machine's apt is set up
// with, and keeps them in cache. It needs no root, and leaves the machine's own apt state alone.
func Download(ctx context.Context, cache, arch string, names ...string) (*Packages, error) {
	for _, program := range []string{"apt-get", "dpkg-deb"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, remedy.Wrap(fmt.Errorf("the image is made from Debian's packages: %w", err),
				"build on Debian or in a Debian container, or name a base image with BASE")
		}
	}
	dir, err := filepath.Abs(filepath.Join(cache, arch))
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}

	debs := filepath.Join(dir, "debs")
	if !fresh(debs, names) {
		if err := fetch(ctx, dir, debs, arch, names); err != nil {
			return nil, fmt.Errorf("download packages for %s: %w", arch, err)
		}
	}
	p := &Packages{files: Layer{}, control: map[string][]byte{}}
	for _, name := range names {
		if err := p.unpack(ctx, name, debOf(debs, name)); err != nil {
			return nil, remedy.Wrap(fmt.Errorf("unpack %s: %w", name, err), "delete %s to download it again", dir)
		}
	}
	return p, nil
}

func debOf(dir, name string) string {
	found, _ := fs.Glob(os.DirFS(dir), name+"_*.deb") // the pattern is well formed
	if len(found) == 0 {
		return ""
	}
	return filepath.Join(dir, found[0])
}

func fresh(debs string, names []string) bool {
	info, err := os.Stat(debs)
	return err == nil && time.Since(info.ModTime()) < cacheLife &&
		!slices.ContainsFunc(names, func(name string) bool { return debOf(debs, name) == "" })
}

func fetch(ctx context.Context, dir, debs, arch string, names []string) error {
	lists, incoming := filepath.Join(dir, "lists"), filepath.Join(dir, "incoming")
	if err := errors.Join(os.RemoveAll(incoming), os.MkdirAll(incoming, 0o755), os.MkdirAll(filepath.Join(lists, "partial"), 0o755)); err != nil {
		return err
	}
	var options []string
	for _, option := range []string{
		"Dir::State::Lists=" + lists, "Dir::State::status=/dev/null", "Dir::Cache=" + dir,
		"APT::Architecture=" + arch, "APT::Architectures=" + arch, "Acquire::Languages=none",
		"Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
	} {
		options = append(options, "-o", option)
	}
	for _, args := range [][]string{{"update"}, append([]string{"download"}, names...)} {
		if _, err := output(ctx, incoming, "apt-get", slices.Concat(options, []string{"-qq"}, args)...); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(debs); err != nil {
		return err
	}
	return os.Rename(incoming, debs)
}

func output(ctx context.Context, dir, program string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(stderr.String()))
	}
	return out, nil
}

func (p *Packages) unpack(ctx context.Context, name, deb string) (err error) {
	if p.control[name], err = output(ctx, "", "dpkg-deb", "--field", deb); err != nil {
		return err
	}
	data, err := output(ctx, "", "dpkg-deb", "--fsys-tarfile", deb)
	if err != nil {
		return err
	}
	return p.files.addArchive(bytes.NewReader(data))
}

// Select returns the files that match the patterns and the shared libraries that they need. It adds
// each package's licence, and its control file where vulnerability scanners look for one.
func (p *Packages) Select(patterns ...string) (Layer, error) {
	layer := Layer{}
	for _, pattern := range patterns {
		before := len(layer)
		for at, file := range p.files {
			if ok, _ := path.Match(pattern, at); ok { // a malformed pattern matches nothing
				layer[at] = file
			}
		}
		if len(layer) == before {
			return nil, fmt.Errorf("no file in the packages matches %s", pattern)
		}
	}
	for _, at := range slices.Sorted(maps.Keys(layer)) {
		if err := p.addLibraries(layer, at); err != nil {
			return nil, err
		}
	}
	for name, control := range p.control {
		layer["/var/lib/dpkg/status.d/"+name] = Text(string(control))
		if licence := "/usr/share/doc/" + name + "/copyright"; p.files[licence].Data != nil {
			layer[licence] = p.files[licence]
		}
	}
	return layer, nil
}

// addLibraries puts libraries straight into /usr/lib, which the loader searches with no cache.
func (p *Packages) addLibraries(layer Layer, at string) error {
	loader, needed, err := layer[at].linkage()
	if err != nil {
		return fmt.Errorf("%s: %w", at, err)
	}
	if loader != "" {
		layer[loader] = Link("/usr/lib/" + path.Base(loader))
		needed = append(needed, path.Base(loader))
	}
	for _, name := range needed {
		library := "/usr/lib/" + name
		if _, ok := layer[library]; ok {
			continue
		}
		file, ok := p.library(name)
		if !ok {
			return fmt.Errorf("%s needs %s, which none of the packages has; add its package to the recipe", at, name)
		}
		layer[library] = file
		if err := p.addLibraries(layer, library); err != nil {
			return err
		}
	}
	return nil
}

// library finds a file by its base name, since releases differ in whether /lib is /usr/lib.
func (p *Packages) library(name string) (File, bool) {
	for at, file := range p.files {
		switch {
		case path.Base(at) != name:
		case file.Link == "":
			return file, true
		case path.Base(file.Link) != name:
			return p.library(path.Base(file.Link))
		}
	}
	return File{}, false
}
