package install

import (
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
)

// reloadTime is how long the runtime is given to load a new block before the drop-in that it replaces goes.
// The runtime reads a list first and its drop-ins afterwards, so a load that straddled both changes would find neither.
const reloadTime = 500 * time.Millisecond

// Successor is the agent that will keep the node after this one.
type Successor int

// The successors.
const (
	// SuccessorCurrent knows every file that this release writes.
	SuccessorCurrent Successor = iota
	// SuccessorInline knows the plugin's block in the primary CNI's list and our copy of a single plugin's
	// file, but no drop-in. Release 0.1.0 is one.
	SuccessorInline
	// SuccessorIstio is Istio's own agent, which knows only the block in the first list.
	SuccessorIstio
)

// HandOver brings the node to the form that a successor knows, with no moment in which the runtime would
// leave the plugin out. If that form cannot be written, the present one stays. It calls done for each file
// that it changes. The caller holds the Lock.
func HandOver(c Config, to Successor, done func(what string)) error {
	if to == SuccessorCurrent || !c.Chained {
		return nil
	}
	c.RenameSingle = false
	removeTempFiles(c)
	wrote := false
	err := c.applyAll(func(dir Dir) []change { return c.successorsForm(dir, to) }, func(what string) {
		wrote = true
		done(what)
	})
	// An owner that undoes each edit would undo the successor's too, so that is no reason to leave files behind.
	if err != nil && !errors.Is(err, errConcurrentWrite) {
		return err
	}
	if wrote {
		time.Sleep(reloadTime)
	}
	return c.applyAll(func(dir Dir) []change { return c.unknownTo(dir, to) }, done)
}

// successorsFile is the one that either older agent joins: the named one, or else the first by name.
func (c Config) successorsFile(dir Dir) (ConfFile, bool) {
	if c.ConfName != "" {
		if named, found := dir.named(c.ConfName); found {
			return named, named.Kind != conflist.Damaged
		}
	}
	first, found := find(dir.Others(), func(ConfFile) bool { return true })
	return first, found && first.Kind != conflist.Damaged
}

// successorsForm returns the changes that put the plugin's block where the successor will look for it.
func (c Config) successorsForm(dir Dir, to Successor) []change {
	f, found := c.successorsFile(dir)
	switch {
	case !found:
		return nil
	case f.Kind == conflist.List:
		if len(f.Entries) > 0 && f.Multus == nil {
			return nil // it may be the successor's already
		}
		after, err := conflist.Insert(dir.original(f), c.Entry)
		if err != nil {
			return nil // the list has only drop-ins, which no older agent can join
		}
		return edit(f, after, "put the entry in")
	case to != SuccessorIstio:
		return nil // a single plugin has its sibling, and release 0.1.0 does not work behind Multus
	}
	// Istio's agent replaces a single plugin's file with a list. If that were left to it, pods would go
	// uncaptured from the removal of our copy until it had started.
	name := conflist.ListName(f.Name)
	list, err := conflist.Convert(dir.original(f), c.Entry)
	if taken, exists := dir.File(name); err != nil || exists && taken.Network != f.Network {
		return nil
	}
	replaced := f.Name
	if f.Parked {
		replaced += parkedSuffix
	}
	return []change{{action: create, name: name, path: filepath.Join(c.ConfDir, name), after: list, description: "wrote"}, deletion(replaced)}
}

// unknownTo returns the changes that remove what the successor would neither update nor uninstall.
func (c Config) unknownTo(dir Dir, to Successor) []change {
	joined, _ := c.successorsFile(dir)
	return slices.DeleteFunc(dir.removals(), func(ch change) bool {
		f, _ := dir.File(ch.name)
		if ch.action == splice && f.Kind == conflist.List && f.Name == joined.Name {
			return true
		}
		return to == SuccessorInline && (ch.action == splice && f.Multus == nil || ch.action == discard && f.Ours())
	})
}
