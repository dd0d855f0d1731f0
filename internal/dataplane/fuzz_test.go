package dataplane

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	meshpod "github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/mesh/exclusion"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// fuzzedPod is a dual-stack pod that lasts for all of a target's inputs.
func fuzzedPod(f *testing.F) (*testnet.Namespace, *Namespace) {
	network, err := testnet.NewNetwork(testnet.Empty(f), capture.IPv4, capture.IPv6)
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(network.Close)
	netns, err := Open(network.Pod.Path)
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { netns.Close() })
	return network.Pod, netns
}

// FuzzNote checks that CHECK's note reads back as it was written, and that someone else's alias of lo is
// neither taken for a note nor overwritten.
func FuzzNote(f *testing.F) {
	for _, seed := range []string{"", "managed by another tool", notePrefix + "nothing", notePrefix + "inbound IPv6, a later word", "istio-cni captured:"} {
		f.Add(seed, uint8(IPv4Flows))
	}
	pod, netns := fuzzedPod(f)
	f.Fuzz(func(t *testing.T, alias string, bits uint8) {
		if strings.Contains(alias, "\x00") || pod.Do(func() error { return netlink.LinkSetAlias(loopback(), alias) }) != nil {
			return // the kernel cannot hold it
		}
		isNote := strings.HasPrefix(alias, notePrefix)
		found, noted, err := netns.Noted()
		if err != nil || noted != isNote {
			t.Fatalf("%q is a note: %v (%v)", alias, noted, err)
		}
		for bit, name := range flowNames {
			if found&(1<<bit) != 0 && !strings.Contains(alias, name) {
				t.Errorf("%q is read as %v", alias, found)
			}
		}
		flows := Flows(bits) & (IPv4Flows | IPv6Flows)
		if err := netns.Note(flows); err != nil {
			t.Fatal(err)
		}
		mayWrite := isNote || alias == ""
		if got, noted, err := netns.Noted(); err != nil || noted != mayWrite || noted && got != flows {
			t.Errorf("over %q, the note of %v reads as %v, %v (%v)", alias, flows, got, noted, err)
		}
	})
}

// FuzzMemory checks that a node's file of failed backends can be read and added to, whatever is in it.
func FuzzMemory(f *testing.F) {
	now := time.Now().Format(time.RFC3339)
	for _, seed := range []string{
		"", "null", "[null]", `[{"backend":"nftables","time":"` + now, `[{"backend":"iptables-legacy","time":"` + now + `","modules":["xt_absent"]}]`,
		`[{"backend":"iptables-nft","time":"9999-01-01T00:00:00Z","reason":"denied","families":[4]}]`,
	} {
		f.Add([]byte(seed))
	}
	path := filepath.Join(f.TempDir(), "backends")
	f.Fuzz(func(t *testing.T, data []byte) {
		if len(data) > maxMemoryBytes/10 {
			return // a file that outgrows the limit is dropped whole
		}
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		memory, added := Memory(path), record{Backend: netfilter.Nftables, Reason: "it was refused"}
		if failures, records := memory.Failures(), memory.read(); len(failures) != len(records) {
			t.Errorf("%+v gives %v", records, failures)
		}
		memory.add(added)
		if records := memory.read(); !slices.ContainsFunc(records, func(r record) bool { return r.isSameFault(added) && r.Reason == added.Reason }) {
			t.Errorf("after %q the new record is lost: %+v", data, records)
		}
		memory.forget(added)
		if records := memory.read(); slices.ContainsFunc(records, added.isSameFault) {
			t.Errorf("after %q the record cannot be forgotten: %+v", data, records)
		}
	})
}

// FuzzReadBack writes an ambient pod's rules to the kernel, with any text in the annotations that shape them, and checks
// that each backend reads them back as the same. Otherwise the agent would rewrite them for ever.
func FuzzReadBack(f *testing.F) {
	f.Add(uint8(0), "25,80-90,85-99,443,3306,5432,65535")
	f.Add(uint8(1), "0.0.0.0/0 192.0.2.0/25 192.0.2.128/25 198.51.100.7 203.0.113.0/24 ::/1")
	f.Add(uint8(2), "veth+,net1,+")
	backends := []netfilter.Backend{netfilter.Nftables, netfilter.IptablesNFT, netfilter.IptablesLegacy}
	_, netns := fuzzedPod(f)
	settings := ambient.DefaultSettings()
	settings.Exclusions.Allowed = []exclusion.Level{exclusion.Pod}
	f.Fuzz(func(t *testing.T, backend uint8, text string) {
		pod := meshpod.Pod{Metadata: meshpod.Metadata{Namespace: "shop", Labels: map[string]string{ambient.ModeLabel: "ambient"}, Annotations: map[string]string{}}}
		for _, key := range append(exclusion.Annotations(), ambient.RerouteVirtualInterfaces) {
			pod.Metadata.Annotations[key] = text
		}
		want := Ambient{Config: ambient.Decide(pod, meshpod.Namespace{}, settings).Config}
		options := Options{Backends: []netfilter.Backend{backends[int(backend)%len(backends)]}, Existing: ReplaceIfDifferent, ReadBack: true}
		defer func() {
			if _, err := netns.Remove(t.Context(), want); err != nil {
				t.Error(err)
			}
		}()
		if _, err := netns.Apply(t.Context(), want, options); err != nil {
			t.Fatalf("%q on %v: %v", text, options.Backends, err)
		}
		if again, err := netns.Apply(t.Context(), want, options); err != nil || again.Changed {
			t.Errorf("%q on %v: the rules were written again (%v)", text, options.Backends, err)
		}
	})
}
