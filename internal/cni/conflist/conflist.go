// Package conflist reads the files of a CNI configuration directory as a runtime does, and works out
// their text with and without the plugin's block (a netconf.Entry). It does no I/O.
//
// Another program's file is edited as text, and never decoded and encoded again, so that removing the
// block gives back the very bytes that the program wrote.
package conflist

import (
	"bytes"
	"encoding/json"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// Kind is what a file holds.
type Kind int

// The kinds.
const (
	// Damaged is a file that a runtime cannot load.
	Damaged Kind = iota
	// List is another program's list of plugins.
	List
	// Single is another program's .conf or .json file, which holds one plugin and has no list to add ours to.
	Single
	// Multus is Multus's own file. Multus delegates to other networks, so if we chained the plugin to it,
	// it could call the plugin twice, or call itself.
	Multus
	// Sibling is a list that we write beside a Single, with a copy of that plugin followed by ours. Its
	// name sorts just before the Single's, so the runtime uses it instead.
	Sibling
	// Standalone holds nothing but istio-cni.
	Standalone
)

const (
	listExtension = ".conflist"
	// siblingSuffix replaces an extension, and sorts before it because '-' is less than '.'.
	siblingSuffix = "-" + netconf.Type + listExtension
	// siblingMark is a key that only a Sibling has.
	siblingMark = "istio-cni.generated-from"
	// standaloneVersion is the newest that every release of Multus can delegate to.
	standaloneVersion = "0.3.1"
)

// File is one configuration file and what Parse made of it. A file that cannot be loaded is a File too,
// of kind Damaged, because its name still decides which file the runtime tries.
type File struct {
	Name string
	Data []byte
	Kind Kind
	// Err says what is wrong with a Damaged file.
	Err error
	// Entries are its istio-cni blocks. A healthy file has one at most.
	Entries []json.RawMessage
	// Plugins are the types of its other plugins.
	Plugins []string
}

// Ours reports whether the whole file is the agent's.
func (f File) Ours() bool { return f.Kind == Sibling || f.Kind == Standalone }

// IsConfig reports whether runtimes consider a file of this name.
func IsConfig(name string) bool {
	return slices.Contains([]string{".conf", listExtension, ".json"}, filepath.Ext(name))
}

// Stem is a name without its extension.
func Stem(name string) string { return strings.TrimSuffix(name, filepath.Ext(name)) }

// SiblingName returns the name of a Single's Sibling.
func SiblingName(single string) string { return Stem(single) + siblingSuffix }

// Parse classifies a file. The extension alone says whether it must be a list, as it does to containerd.
func Parse(name string, data []byte) File {
	f := File{Name: name, Data: data}
	switch {
	case len(bytes.TrimSpace(data)) == 0:
		f.Err = errors.New("it is empty")
	case filepath.Ext(name) == listExtension:
		f.parseList()
	default:
		f.parseSingle()
	}
	// A damaged Sibling still counts as ours, so that the installer rewrites it and does not wait for
	// some other program to.
	if strings.HasSuffix(name, siblingSuffix) && (len(data) == 0 || bytes.Contains(data, []byte(siblingMark))) {
		f.Kind, f.Err = Sibling, nil
	}
	return f
}

func (f *File) parseSingle() {
	if typeOf(f.Data) == netconf.Type {
		f.Kind, f.Entries = Standalone, []json.RawMessage{f.Data}
		return
	}
	conf, err := libcni.NetworkPluginConfFromBytes(f.Data)
	if err != nil {
		f.Err = err
		return
	}
	f.setPlugins(Single, conf)
}

func (f *File) parseList() {
	spans, err := pluginSpans(f.Data)
	if err != nil {
		f.Err = err
		return
	}
	for _, s := range spans {
		if s.ours {
			f.Entries = append(f.Entries, f.Data[s.start:s.end])
		}
	}
	if len(f.Entries) == len(spans) {
		f.Kind = Standalone
		return
	}
	// The installer can fix a fault in the plugin's own block, so the list is validated without it.
	var list *libcni.NetworkConfigList
	withoutOurs, err := Remove(f.Data)
	if err == nil {
		list, err = libcni.NetworkConfFromBytes(withoutOurs)
	}
	if err != nil {
		f.Err = err
		return
	}
	f.setPlugins(List, list.Plugins...)
}

// setPlugins records the file's plugins and its kind, which is Multus if any of them is.
func (f *File) setPlugins(kind Kind, plugins ...*libcni.PluginConfig) {
	f.Kind = kind
	for _, plugin := range plugins {
		f.Plugins = append(f.Plugins, plugin.Network.Type)
		if plugin.Network.Type == "multus" || plugin.Network.Type == "multus-shim" {
			f.Kind = Multus
		}
	}
}

// generatedList is a list of which we write every byte.
type generatedList struct {
	Source      string            `json:"istio-cni.generated-from,omitempty"`
	CNIVersion  string            `json:"cniVersion,omitempty"`
	CNIVersions json.RawMessage   `json:"cniVersions,omitempty"`
	Name        string            `json:"name"`
	Plugins     []json.RawMessage `json:"plugins"`
}

// Wrap returns the text of a Single's Sibling: a list with the same network name and version, which
// holds the Single's plugin and then ours.
func Wrap(single File, e netconf.Entry) ([]byte, error) {
	var list generatedList
	if err := json.Unmarshal(single.Data, &list); err != nil {
		return nil, err
	}
	list.Source, list.Plugins = single.Name, []json.RawMessage{single.Data, marshal(e, "", "")}
	return append(marshal(list, "", "  "), '\n'), nil
}

// Alone returns the text of a Standalone file: a list if the name ends in .conflist, or else a bare block.
func Alone(name string, e netconf.Entry) []byte {
	if filepath.Ext(name) == listExtension {
		list := generatedList{CNIVersion: standaloneVersion, Name: e.Name, Plugins: []json.RawMessage{marshal(e, "", "")}}
		return append(marshal(list, "", "  "), '\n')
	}
	e.CNIVersion = standaloneVersion
	return append(marshal(e, "", "  "), '\n')
}
