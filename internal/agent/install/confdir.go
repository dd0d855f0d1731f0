package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// maxLinks is how many symbolic links in a row are followed before they are taken for a loop.
const maxLinks = 16

// ConfFile is a file of the configuration directory.
type ConfFile struct {
	conflist.File
	// Path is where its bytes are, past any symbolic links.
	Path string
}

// ReadConfDir returns the files that a container runtime considers, sorted by name. The runtime uses the
// first. A file that cannot be read is returned too, as conflist.Damaged.
func (c Config) ReadConfDir() ([]ConfFile, error) {
	listing, err := os.ReadDir(c.ConfDir)
	if err != nil {
		return nil, remedy.Wrap(fmt.Errorf("read the CNI configuration directory: %w", err),
			"mount the node's there")
	}
	var files []ConfFile
	for _, item := range listing {
		if item.IsDir() || !conflist.IsConfig(item.Name()) && item.Name() != c.ConfName {
			continue
		}
		path, data, err := c.readThroughLinks(filepath.Join(c.ConfDir, item.Name()))
		switch {
		case err == nil:
			files = append(files, ConfFile{conflist.Parse(item.Name(), data), path})
		case !errors.Is(err, fs.ErrNotExist):
			files = append(files, ConfFile{conflist.File{Name: item.Name(), Err: err}, path})
		}
	}
	return files, nil
}

// readThroughLinks returns the path and content of the file that path leads to. It follows symbolic
// links itself, because an absolute link names a path on the node, which this container mounts elsewhere.
func (c Config) readThroughLinks(path string) (string, []byte, error) {
	link := ""
	for range maxLinks {
		info, err := os.Lstat(path)
		switch {
		case err != nil && link != "":
			return path, nil, fmt.Errorf("it is a link to %s, which is missing, or outside %s and so out of this container's reach", link, c.HostConfDir)
		case err != nil:
			return path, nil, err
		case info.Mode().IsRegular():
			data, err := os.ReadFile(path)
			return path, data, err
		case info.Mode()&fs.ModeSymlink == 0:
			return path, nil, errors.New("it is not a regular file")
		}
		if link, err = os.Readlink(path); err != nil {
			return path, nil, err
		}
		if inside, ok := strings.CutPrefix(link, filepath.Clean(c.HostConfDir)+"/"); ok {
			path = filepath.Join(c.ConfDir, inside)
		} else if filepath.IsAbs(link) {
			path = link
		} else if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
			path = filepath.Join(dir, link)
		}
	}
	return path, nil, errors.New("it is a loop of links")
}

// hostPath names a file of the configuration directory as the node's administrator knows it.
func (c Config) hostPath(name string) string { return filepath.Join(c.HostConfDir, name) }

// StandaloneName is the file that holds the plugin's block when Chained is false.
func (c Config) StandaloneName() string { return cmp.Or(c.ConfName, DefaultStandaloneName) }

// Primary picks the primary CNI's file, to whose network the plugin is added: the one that ConfName
// names, or else the first that is not ours. The error says why there is no file to add it to.
func (c Config) Primary(files []ConfFile) (ConfFile, error) {
	others := slices.DeleteFunc(slices.Clone(files), ConfFile.Ours)
	at := 0
	if c.ConfName != "" {
		at = slices.IndexFunc(others, func(f ConfFile) bool { return f.Name == c.ConfName })
		if at < 0 { // the file may have another extension, such as .conflist for .conf
			at = slices.IndexFunc(others, func(f ConfFile) bool { return conflist.Stem(f.Name) == conflist.Stem(c.ConfName) })
		}
		if at < 0 {
			return ConfFile{}, remedy.Wrap(fmt.Errorf("waiting for the primary CNI to write %s", c.hostPath(c.ConfName)),
				"if it uses another name, correct or clear cniConfFileName")
		}
	}
	if len(others) == 0 {
		return ConfFile{}, remedy.Wrap(fmt.Errorf("waiting for the primary CNI to write its configuration in %s", c.HostConfDir),
			"if this node keeps it elsewhere, set cniConfDir or platform")
	}
	switch primary := others[at]; primary.Kind {
	case conflist.Damaged:
		return primary, remedy.Wrap(fmt.Errorf("%s is left alone because it cannot be loaded: %w", c.hostPath(primary.Name), primary.Err),
			"restart the primary CNI to have it rewritten, or remove it")
	case conflist.Multus:
		return primary, remedy.Wrap(fmt.Errorf("%s is left alone because it is Multus's own", c.hostPath(primary.Name)),
			"install with chained=false, provider=multus")
	default:
		return primary, nil
	}
}
