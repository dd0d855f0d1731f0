// Package conflist reads the files of a CNI configuration directory as a runtime does, and works out
// their text with and without the istio-cni entry. It does no I/O.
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
	// Damaged is what a runtime cannot load.
	Damaged Kind = iota
	// List is another program's list of plugins.
	List
	// Single is another program's one plugin.
	Single
	// Multus delegates to other networks, so with our entry it could call us twice, or call itself.
	Multus
	// Sibling is a list of ours that stands in for a Single.
	Sibling
	// Standalone holds nothing but istio-cni.
	Standalone
)

const (
	listExtension = ".conflist"
	// siblingSuffix replaces an extension, and sorts before it because '-' is less than '.'.
	siblingSuffix = "-" + netconf.Type + listExtension
	siblingMark   = "istio-cni.generated-from"
	// standaloneVersion is the newest that every release of Multus can delegate to.
	standaloneVersion = "0.3.1"
)

// File is one configuration file.
type File struct {
	Name string
	Data []byte
	Kind Kind
	// Err says what is wrong with a Damaged file.
	Err error
	// Entries are its istio-cni entries.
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

// SiblingName is the name of the list that stands in for a Single.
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
	// Ours even when damaged, so that it is rewritten rather than waited for.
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
	var conf *libcni.PluginConfig
	if conf, f.Err = libcni.NetworkPluginConfFromBytes(f.Data); f.Err == nil {
		f.holds(Single, conf)
	}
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
	// A fault in our own entry is ours to mend, so the list is judged without it.
	var list *libcni.NetworkConfigList
	bare, err := Remove(f.Data)
	if err == nil {
		list, err = libcni.NetworkConfFromBytes(bare)
	}
	if f.Err = err; err == nil {
		f.holds(List, list.Plugins...)
	}
}

func (f *File) holds(kind Kind, plugins ...*libcni.PluginConfig) {
	f.Kind = kind
	for _, plugin := range plugins {
		f.Plugins = append(f.Plugins, plugin.Network.Type)
		if plugin.Network.Type == "multus" || plugin.Network.Type == "multus-shim" {
			f.Kind = Multus
		}
	}
}

// generated is a list that we write whole.
type generated struct {
	Source      string            `json:"istio-cni.generated-from,omitempty"`
	CNIVersion  string            `json:"cniVersion,omitempty"`
	CNIVersions json.RawMessage   `json:"cniVersions,omitempty"`
	Name        string            `json:"name"`
	Plugins     []json.RawMessage `json:"plugins"`
}

// Wrap returns a Single's sibling: the same network, with the same name and version, and then the entry.
func Wrap(single File, e netconf.Entry) ([]byte, error) {
	var list generated
	if err := json.Unmarshal(single.Data, &list); err != nil {
		return nil, err
	}
	list.Source, list.Plugins = single.Name, []json.RawMessage{single.Data, marshal(e, "", "")}
	return append(marshal(list, "", "  "), '\n'), nil
}

// Alone returns a Standalone file, in the form that its name calls for.
func Alone(name string, e netconf.Entry) []byte {
	if filepath.Ext(name) == listExtension {
		list := generated{CNIVersion: standaloneVersion, Name: e.Name, Plugins: []json.RawMessage{marshal(e, "", "")}}
		return append(marshal(list, "", "  "), '\n')
	}
	e.CNIVersion = standaloneVersion
	return append(marshal(e, "", "  "), '\n')
}
