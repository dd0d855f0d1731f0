package conflist

import (
	"encoding/json"
	"errors"
	"path"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// MultusPrograms are the types of the thin and the thick Multus.
var MultusPrograms = []string{"multus", "multus-shim"}

// MultusConfig is what Multus's block says about the networks that it delegates to. Thin Multus embeds a
// copy of the primary CNI's network under "delegates", and thick Multus names its file in "clusterNetwork".
type MultusConfig struct {
	// ClusterNetwork is a path in Multus's container, or a NetworkAttachmentDefinition's name. It overrides Embeds.
	ClusterNetwork string
	// Embeds is whether there is an embedded network, and EmbeddedNetwork is its name.
	Embeds          bool
	EmbeddedNetwork string
	// ConfDir is where Multus looks for the file of a NetworkAttachmentDefinition that has no spec. It is
	// empty for Multus's default.
	ConfDir string

	// These are where the two values lie in the file's text.
	clusterNetwork, embedded span
}

// parseMultus fills in f.Multus if the file has Multus's block. The file's text is known to be valid.
func (f *File) parseMultus() {
	if !slices.ContainsFunc(f.Plugins, isMultus) {
		return
	}
	blocks := []span{{end: len(f.Data)}}
	if f.Kind == List {
		blocks, _ = pluginSpans(f.Data)
	}
	at := slices.IndexFunc(blocks, func(s span) bool { return isMultus(typeOf(s.in(f.Data))) })
	if at < 0 {
		return
	}
	m := &MultusConfig{}
	m.ClusterNetwork, m.clusterNetwork = stringMember(f.Data, blocks[at], "clusterNetwork")
	m.ConfDir, _ = stringMember(f.Data, blocks[at], "confDir")
	array, _, _ := member(f.Data, blocks[at], "delegates")
	if delegates, _ := elementSpans(array.in(f.Data), array.start); len(delegates) > 0 {
		m.Embeds, m.embedded = true, delegates[0]
		m.EmbeddedNetwork, _ = stringMember(f.Data, m.embedded, "name")
		network := m.embedded.in(f.Data)
		plugins, _ := pluginSpans(network) // a single plugin has none
		f.Entries = append(f.Entries, ourBlocks(network, plugins)...)
	}
	f.Multus = m
}

func isMultus(pluginType string) bool { return slices.Contains(MultusPrograms, pluginType) }

// stringMember returns a member of an object, or "" if it is missing or is not a string.
func stringMember(text []byte, object span, name string) (value string, at span) {
	at, _, _ = member(text, object, name)
	_ = json.Unmarshal(at.in(text), &value)
	return value, at
}

// InsertInEmbedded returns the text of Multus's file with the plugin's block in the network that it embeds.
// If that network is a single plugin, it becomes a list.
func InsertInEmbedded(f File, e netconf.Entry) ([]byte, error) {
	network := f.Multus.embedded.in(f.Data)
	joined, err := Insert(network, e)
	if errors.Is(err, errNoPluginsKey) && typeOf(network) != "" {
		joined, err = wrap(network, f.Name, e)
	}
	if err != nil {
		return nil, err
	}
	return f.Multus.embedded.replaceIn(f.Data, joined), nil
}

// RemoveFromEmbedded undoes InsertInEmbedded byte for byte. It also serves when Multus has made its copy
// from a file that had the plugin's block. Any other file's text is returned as it is.
func RemoveFromEmbedded(f File) []byte {
	if f.Multus == nil || !f.Multus.Embeds {
		return f.Data
	}
	network := f.Multus.embedded.in(f.Data)
	original, err := Remove(network)
	if err != nil {
		return f.Data // it is not a list, so it has no block of ours
	}
	if _, marked, _ := member(network, span{end: len(network)}, siblingMark); marked {
		plugins, _ := pluginSpans(original) // Remove has just read it
		original = plugins[0].in(original)
	}
	return f.Multus.embedded.replaceIn(f.Data, original)
}

// Redirect returns the text of Multus's file with its clusterNetwork naming another file of the same directory.
func Redirect(f File, name string) []byte {
	dir, current := path.Split(f.Multus.ClusterNetwork)
	if current == name {
		return f.Data
	}
	return f.Multus.clusterNetwork.replaceIn(f.Data, marshal(dir+name, "", ""))
}
