package conflist

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

const (
	// DropInName is our drop-in's name in its network's folder. Runtimes run drop-ins in order of name, and
	// the plugin must come after the one that makes the pod's interface.
	DropInName = "zz-istio-cni.conf"
	// standaloneVersion is the newest that every release of Multus can delegate to.
	standaloneVersion = "0.3.1"
)

// listHeader is all of a list that we generate, but for its plugins.
type listHeader struct {
	Source      string          `json:"istio-cni.generated-from,omitempty"`
	CNIVersion  string          `json:"cniVersion,omitempty"`
	CNIVersions json.RawMessage `json:"cniVersions,omitempty"`
	Name        string          `json:"name"`
}

// with returns the list's text. The blocks go in as they are, so that each can be cut out again unchanged.
func (h listHeader) with(blocks ...[]byte) []byte {
	fields := bytes.TrimSuffix(marshal(h, "", "  "), []byte("\n}"))
	return slices.Concat(fields, []byte(",\n  \"plugins\": [\n    "), bytes.Join(blocks, []byte(",\n    ")), []byte("\n  ]\n}"))
}

// wrap makes a list of a single plugin's block and ours, with the same network name and version.
// Unless source is empty, the list is marked as ours.
func wrap(single []byte, source string, e netconf.Entry) ([]byte, error) {
	var header listHeader
	if err := json.Unmarshal(single, &header); err != nil {
		return nil, err
	}
	header.Source = source
	return header.with(bytes.TrimSpace(single), marshal(e, "    ", "  ")), nil
}

// Wrap returns the text of a Single's Sibling.
func Wrap(single File, e netconf.Entry) ([]byte, error) {
	list, err := wrap(single.Data, single.Name, e)
	return append(list, '\n'), err
}

// Convert returns the text of a List that replaces a single plugin's file for good, as Istio's agent makes one.
func Convert(single []byte, e netconf.Entry) ([]byte, error) {
	list, err := wrap(single, "", e)
	return append(list, '\n'), err
}

// Alone returns the text of a Standalone file: a list if the name ends in .conflist, or else a bare block.
func Alone(name string, e netconf.Entry) []byte {
	if filepath.Ext(name) == listExtension {
		return append(listHeader{CNIVersion: standaloneVersion, Name: e.Name}.with(marshal(e, "    ", "  ")), '\n')
	}
	e.CNIVersion = standaloneVersion
	return append(marshal(e, "", "  "), '\n')
}

// DropIn returns the text of our drop-in. readBy is the runtime that is known to read it, or empty.
func DropIn(e netconf.Entry, readBy string) []byte {
	e.Type, e.ReadBy = netconf.DropInType, readBy
	return append(marshal(e, "", "  "), '\n')
}
