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
	discard
)

// change is one write to the configuration directory.
type change struct {
	action        action
	name, path    string
	before, after []byte
	// what reads on to the file's name in a log line.
	what string
}

func (c Config) apply(ch change) error {
	switch ch.action {
	case create:
		return replace(ch.path, bytes.NewReader(ch.after), c.ConfMode)
	case splice:
		return edit(ch.path, ch.before, ch.after)
	default:
		_, err := remove(filepath.Join(c.ConfDir, ch.name))
		return err
	}
}

// plan is what the configuration directory needs.
type plan struct {
	// put gets the entry in. It is nil if the entry is there, or if blocked says why it cannot be.
	put     *change
	blocked error
	// tidy clears up after earlier plans. It comes second, so that the entry is never absent.
	tidy []change
	// source is the text that put was made from.
	source  []byte
	warning string
}

func (c Config) plan(files []ConfFile) plan {
	if !c.Chained {
		return c.planStandalone(files)
	}
	primary, err := c.Primary(files)
	p := plan{blocked: err, source: primary.Data}
	carrier := primary.Name
	switch {
	case err != nil:
	case primary.Kind == conflist.Single:
		carrier = conflist.SiblingName(primary.Name)
		p.put, p.blocked = c.wrap(primary, files)
	default:
		after, err := conflist.Insert(primary.Data, c.Entry)
		if p.blocked = err; err == nil && !bytes.Equal(after, primary.Data) {
			p.put = &change{splice, primary.Name, primary.Path, primary.Data, after, "put the entry in"}
		}
	}
	for _, f := range files {
		if f.Ours() && f.Name != carrier {
			p.tidy = append(p.tidy, c.maintain(f, primary, files)...)
		}
	}
	if first := slices.IndexFunc(files, func(f ConfFile) bool { return !f.Ours() }); err == nil && files[first].Name != primary.Name {
		p.warning = fmt.Sprintf("the entry goes with %s, as cniConfFileName says, but the runtime uses %s; unless that delegates to it, no pod is captured: clear cniConfFileName",
			c.hostPath(primary.Name), files[first].Name)
	}
	return p
}

// maintain deals with a file of ours that does not carry the entry for the primary.
func (c Config) maintain(ours, primary ConfFile, files []ConfFile) []change {
	shadows := ours.Name < primary.Name
	if ours.Kind == conflist.Standalone {
		if shadows {
			return []change{discarding(ours)}
		}
		return nil
	}
	at := slices.IndexFunc(files, func(f ConfFile) bool { return conflist.SiblingName(f.Name) == ours.Name })
	switch {
	case at >= 0 && files[at].Kind == conflist.Damaged:
		return nil // its owner may be half way through a write
	case at < 0 || shadows || files[at].Kind != conflist.Single:
		return []change{discarding(ours)}
	}
	if refresh, _ := c.wrap(files[at], files); refresh != nil {
		return []change{*refresh}
	}
	return nil
}

func (c Config) wrap(single ConfFile, files []ConfFile) (*change, error) {
	after, err := conflist.Wrap(single.File, c.Entry)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.hostPath(single.Name), err)
	}
	return c.own(conflist.SiblingName(single.Name), after, files)
}

// own makes a file of ours hold content, unless the name is another program's.
func (c Config) own(name string, content []byte, files []ConfFile) (*change, error) {
	ch := change{action: create, name: name, path: filepath.Join(c.ConfDir, name), after: content, what: "wrote"}
	if at := slices.IndexFunc(files, func(f ConfFile) bool { return f.Name == name }); at >= 0 {
		f := files[at]
		mangled := f.Kind == conflist.Damaged && f.Data != nil && strings.Contains(name, netconf.Type)
		if !f.Ours() && !mangled {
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
	if p.put, p.blocked = c.own(name, conflist.Alone(name, c.Entry), files); p.blocked == nil {
		// What a chained installation left would run the plugin a second time, with old settings.
		p.tidy = removals(slices.DeleteFunc(slices.Clone(files), func(f ConfFile) bool { return f.Name == name }))
	}
	return p
}

// removals takes every trace of the plugin out of files.
func removals(files []ConfFile) []change {
	var changes []change
	for _, f := range files {
		if f.Ours() {
			changes = append(changes, discarding(f))
		} else if after, err := conflist.Remove(f.Data); err == nil && len(f.Entries) > 0 {
			changes = append(changes, change{splice, f.Name, f.Path, f.Data, after, "took the entry out of"})
		}
	}
	return changes
}

func discarding(f ConfFile) change { return change{action: discard, name: f.Name, what: "removed"} }
