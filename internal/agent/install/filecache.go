package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
)

const (
	// maxLinks is how many symbolic links in a row are followed before they are taken for a loop.
	maxLinks = 16
	// maxFileSize is the largest configuration that is joined. Parsing takes some thirty times a file's size in memory.
	maxFileSize = 4 << 20
	// entryAllowance lets a file that was just under the limit be read once it holds our block.
	entryAllowance = 64 << 10
	// timestampStep is the coarsest step of a file system's clock. A file that changed more recently than
	// that can change again and keep its fingerprint.
	timestampStep = time.Second
)

var errTooLarge = fmt.Errorf("it is larger than %d MiB, the most that the agent reads", maxFileSize>>20)

// fileCache reads the configuration directory again and again, and parses only the files that have changed.
// It also sums up each pass in a text that is the same only if everything that was looked at is.
type fileCache struct {
	config Config
	// These are by name, from the previous pass and from this one.
	previous, current map[string]cachedFile
	summary           strings.Builder
	// parsed counts the files that were parsed, in all passes.
	parsed int
}

type cachedFile struct {
	ConfFile
	fingerprint fingerprint
}

func newFileCache(c Config) *fileCache { return &fileCache{config: c} }

func (fc *fileCache) startPass() {
	fc.previous, fc.current = fc.current, map[string]cachedFile{}
	fc.summary.Reset()
}

func (fc *fileCache) endPass() {
	fc.previous = nil
	fc.note(fc.parsed)
}

// note adds something that was seen to the pass's summary.
func (fc *fileCache) note(seen ...any) { fmt.Fprintln(&fc.summary, seen...) }

func (fc *fileCache) exists(path string) bool {
	_, err := os.Lstat(path) // a link's target is in the node's terms
	fc.note(path, err == nil)
	return err == nil
}

func (fc *fileCache) hasProgram(name string) bool {
	return fc.exists(filepath.Join(fc.config.BinDir, name))
}

// read returns the file at a path below the directory, parsed as if it had the given name.
func (fc *fileCache) read(relative, name string) (f ConfFile, found bool) {
	path, err := fc.config.followLinks(filepath.Join(fc.config.ConfDir, relative))
	fc.note(relative, path, err)
	now, _ := fingerprintOf(path)
	if cached, known := fc.previous[relative]; known && err == nil && cached.Path == path && cached.fingerprint == now {
		fc.current[relative] = cached
		return cached.ConfFile, true
	}
	settled := time.Since(time.Unix(now.changed.Unix())).Abs() > timestampStep
	var file conflist.File
	if err == nil {
		fc.parsed++
		file, err = parseFile(path, name)
	}
	if err != nil {
		file = conflist.File{Name: name, Err: err}
	}
	f = ConfFile{File: file, Path: path}
	if settled && (err == nil || errors.Is(err, errTooLarge)) {
		fc.current[relative] = cachedFile{f, now}
	}
	return f, !errors.Is(err, fs.ErrNotExist)
}

func parseFile(path, name string) (conflist.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return conflist.File{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+entryAllowance+1))
	if err != nil {
		return conflist.File{}, err
	}
	if len(data) > maxFileSize+entryAllowance {
		return conflist.File{}, errTooLarge
	}
	f := conflist.Parse(name, data)
	if len(data) > maxFileSize && len(f.Entries) == 0 {
		return conflist.File{}, errTooLarge
	}
	return f, nil
}

// followLinks returns the path of the regular file that path leads to. It follows symbolic links itself,
// because an absolute link names a path on the node, which this container mounts elsewhere.
func (c Config) followLinks(path string) (string, error) {
	link := ""
	for range maxLinks {
		info, err := os.Lstat(path)
		switch {
		case err != nil && link != "":
			return path, fmt.Errorf("it is a link to %s, which is missing, or outside %s and so out of this container's reach", link, c.HostConfDir)
		case err != nil:
			return path, err
		case info.Mode().IsRegular():
			return path, nil
		case info.Mode()&fs.ModeSymlink == 0:
			return path, errors.New("it is not a regular file")
		}
		if link, err = os.Readlink(path); err != nil {
			return path, err
		}
		if inside, ok := strings.CutPrefix(link, filepath.Clean(c.HostConfDir)+"/"); ok {
			path = filepath.Join(c.ConfDir, inside)
		} else if filepath.IsAbs(link) {
			path = link
		} else if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
			path = filepath.Join(dir, link)
		}
	}
	return path, errors.New("it is a loop of links")
}
