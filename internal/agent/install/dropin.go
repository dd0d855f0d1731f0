package install

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// ownFolderMode marks a drop-in folder that we made, and so may remove. A mode is the one mark that
// mkdir can set, so no crash leaves a folder without it.
const ownFolderMode = fs.ModeDir | fs.ModeSticky | 0o700

// DropIn is our file in a network's folder, CONF/NETWORK/. A runtime with libcni 1.3 or later adds each
// .conf file there to the network's list, so the primary CNI can rewrite its own file and not lose the plugin.
type DropIn struct {
	Network string
	// Data is nil if a folder that we made has lost the file.
	Data []byte
	// readBy is the runtime that was known to read it when it was written.
	readBy Runtime
}

// Name is its path below the configuration directory.
func (d DropIn) Name() string { return filepath.Join(d.Network, conflist.DropInName) }

// DropIn returns our drop-in for a network.
func (d Dir) DropIn(network string) (DropIn, bool) {
	return find(d.DropIns, func(dropIn DropIn) bool { return dropIn.Network == network && dropIn.Data != nil })
}

func (fc *fileCache) readDropIn(folder string) (d DropIn, found bool) {
	d.Network = folder
	if f, found := fc.read(d.Name(), conflist.DropInName); found && f.Data != nil {
		entry, _ := netconf.Parse(f.Data) // a damaged one is written again
		d.Data, d.readBy = f.Data, Runtime(entry.ReadBy)
		return d, true
	}
	return d, isOwnFolder(filepath.Join(fc.config.ConfDir, folder))
}

// othersDropIns returns the types of the plugins that other programs have put in a network's folder,
// and whether all of those files load.
func (fc *fileCache) othersDropIns(network string) (types []string, load bool) {
	paths, _ := libcni.ConfFiles(filepath.Join(fc.config.ConfDir, network), []string{".conf"}) // then there are none
	load = true
	for _, path := range paths {
		if name := filepath.Base(path); name != conflist.DropInName {
			f, _ := fc.read(filepath.Join(network, name), name)
			types, load = append(types, f.Plugins...), load && f.Kind != conflist.Damaged
		}
	}
	return types, load
}

func isOwnFolder(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode()&^fs.ModeSetgid == ownFolderMode // the set-group-ID bit is inherited
}

func (c Config) writeDropIn(path string, content []byte) error {
	if err := os.Mkdir(filepath.Dir(path), ownFolderMode); err == nil {
		if err := syncDir(filepath.Dir(path)); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrExist) {
		return writeError(filepath.Dir(path), err)
	}
	return replace(path, bytes.NewReader(content), c.ConfMode)
}

// removeDropIn also removes the folder, if we made it and nobody else has put a file there.
func removeDropIn(path string) error {
	if _, err := remove(path); err != nil || !isOwnFolder(filepath.Dir(path)) {
		return err
	}
	if err := os.Remove(filepath.Dir(path)); err != nil && !errors.Is(err, unix.ENOTEMPTY) {
		return writeError(filepath.Dir(path), err)
	}
	return syncDir(filepath.Dir(path))
}
