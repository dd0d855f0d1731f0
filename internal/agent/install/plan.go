package install

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

type action int

const (
	// create writes a file that is wholly ours.
	create action = iota
	// splice edits another program's file.
	splice
	// discard deletes a file that is wholly ours.
	discard
)

// change is one write to the configuration directory.
type change struct {
	action action
	// name is the file's name in the directory, and path is where that leads, past any symbolic links.
	name, path string
	// before is the content that a splice expects to find, and after is the content to write.
	before, after []byte
	// description goes before the file's name in the log, as in "removed".
	description string
}

func (c Config) apply(ch change) error {
	switch ch.action {
	case create:
		return replace(ch.path, bytes.NewReader(ch.after), c.ConfMode)
	case splice:
		return editOthersFile(ch.path, ch.before, ch.after)
	default:
		_, err := remove(filepath.Join(c.ConfDir, ch.name))
		return err
	}
}

// plan lists the changes that would bring the configuration directory to the wanted state. Making a plan
// writes nothing; Installer.syncEntry carries it out.
type plan struct {
	// install adds the plugin's block, or updates it. It is nil if the block is already right, or if
	// blocked says why it cannot be added.
	install *change
	blocked error
	// cleanup updates or removes what earlier plans wrote. It is applied after install, so that the
	// runtime never sees a configuration without the plugin.
	cleanup []change
	// primaryContent is what the primary CNI's file held when the plan was made.
	primaryContent []byte
	// warning is about a setting that is obeyed, but is probably a mistake.
	warning string
}

func (c Config) plan(files []ConfFile) plan {
	if !c.Chained {
		return c.planStandalone(files)
	}
	primary, err := c.Primary(files)
	p := plan{blocked: err, primaryContent: primary.Data}
	fileWithBlock := primary.Name
	switch {
	case err != nil:
	case primary.Kind == conflist.Single:
		fileWithBlock = conflist.SiblingName(primary.Name)
		p.install, p.blocked = c.planSibling(primary, files)
	default:
		after, err := conflist.Insert(primary.Data, c.Entry)
		p.blocked = err
		if err == nil && !bytes.Equal(after, primary.Data) {
			p.install = &change{splice, primary.Name, primary.Path, primary.Data, after, "put the entry in"}
		}
	}
	for _, f := range files {
		if f.Ours() && f.Name != fileWithBlock {
			p.cleanup = append(p.cleanup, c.planSpareFile(f, primary, files)...)
		}
	}
	if first := slices.IndexFunc(files, func(f ConfFile) bool { return !f.Ours() }); err == nil && files[first].Name != primary.Name {
		p.warning = fmt.Sprintf("the entry goes with %s, as cniConfFileName says, but the runtime uses %s; unless that delegates to it, no pod is captured: clear cniConfFileName",
			c.hostPath(primary.Name), files[first].Name)
	}
	return p
}

// planSpareFile deals with a file of ours that is not the one in use for the primary CNI. It is deleted
// if it sorts first, because the runtime would pick it. Otherwise a sibling is updated when its original
// changes and deleted when that goes, so that it is right if that network becomes the first again.
func (c Config) planSpareFile(ours, primary ConfFile, files []ConfFile) []change {
	sortsFirst := ours.Name < primary.Name
	if ours.Kind == conflist.Standalone {
		if sortsFirst {
			return []change{deletion(ours)}
		}
		return nil
	}
	at := slices.IndexFunc(files, func(f ConfFile) bool { return conflist.SiblingName(f.Name) == ours.Name })
	switch {
	case at >= 0 && files[at].Kind == conflist.Damaged:
		return nil // its owner may be half way through a write
	case at < 0 || sortsFirst || files[at].Kind != conflist.Single:
		return []change{deletion(ours)}
	}
	if refresh, _ := c.planSibling(files[at], files); refresh != nil {
		return []change{*refresh}
	}
	return nil
}

// planSibling returns the change, if any, that gives a single plugin's file an up-to-date conflist.Sibling.
func (c Config) planSibling(single ConfFile, files []ConfFile) (*change, error) {
	after, err := conflist.Wrap(single.File, c.Entry)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.hostPath(single.Name), err)
	}
	return c.planOwnFile(conflist.SiblingName(single.Name), after, files)
}

// planOwnFile returns the change that makes a file of ours hold content, or nil if it already does.
// It fails if another program's file has that name.
func (c Config) planOwnFile(name string, content []byte, files []ConfFile) (*change, error) {
	ch := change{action: create, name: name, path: filepath.Join(c.ConfDir, name), after: content, description: "wrote"}
	if at := slices.IndexFunc(files, func(f ConfFile) bool { return f.Name == name }); at >= 0 {
		f := files[at]
		oursButDamaged := f.Kind == conflist.Damaged && f.Data != nil && strings.Contains(name, netconf.Type)
		if !f.Ours() && !oursButDamaged {
			return nil, remedy.Wrap(fmt.Errorf("%s is left alone because it is not ours", c.hostPath(name)),
				"give cniConfFileName a name of its own, or set chained=true to join that network")
		}
		ch.path = f.Path
	}
	if holds(ch.path, content, c.ConfMode) {
		return nil, nil
	}
	return &ch, nil
}

func (c Config) planStandalone(files []ConfFile) plan {
	var p plan
	name := c.StandaloneName()
	p.install, p.blocked = c.planOwnFile(name, conflist.Alone(name, c.Entry), files)
	if p.blocked == nil {
		// What a chained installation left would run the plugin a second time, with old settings.
		p.cleanup = removals(slices.DeleteFunc(slices.Clone(files), func(f ConfFile) bool { return f.Name == name }))
	}
	return p
}

// removals returns the changes that take every trace of the plugin out of files.
func removals(files []ConfFile) []change {
	var changes []change
	for _, f := range files {
		if f.Ours() {
			changes = append(changes, deletion(f))
		} else if after, err := conflist.Remove(f.Data); err == nil && len(f.Entries) > 0 {
			changes = append(changes, change{splice, f.Name, f.Path, f.Data, after, "took the entry out of"})
		}
	}
	return changes
}

func deletion(f ConfFile) change {
	return change{action: discard, name: f.Name, description: "removed"}
}
