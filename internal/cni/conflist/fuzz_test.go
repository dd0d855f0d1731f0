package conflist

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/containernetworking/cni/libcni"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// addNodesFiles seeds a target with the files of real primary CNIs.
func addNodesFiles(f *testing.F) {
	paths, _ := filepath.Glob("../../agent/install/testdata/net.d/*/*.conf*") // the pattern is well formed
	if len(paths) == 0 {
		f.Fatal("the sample configurations are missing")
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
	}
}

// FuzzBackstop checks that a list takes one backstop, keeps its other plugins, and gets its own bytes back.
func FuzzBackstop(f *testing.F) {
	addNodesFiles(f)
	f.Add([]byte(`{"name":"n","plugins":[{"type":"a"},{"type":"istio-cni-dropin","backstop":true},{"type":"istio-cni","ipam":{}}]}`))
	f.Fuzz(func(t *testing.T, list []byte) {
		original, before := bytes.Clone(list), Parse("a.conflist", list)
		with, err := InsertBackstop(list, netconf.New())
		if !bytes.Equal(list, original) {
			t.Fatal("the input was changed")
		}
		if before.Kind != List || before.OnlyDropIns {
			return
		}
		if err != nil {
			t.Fatalf("a list that loads was refused: %v", err)
		}
		if after := Parse("a.conflist", with); after.Kind != List || len(after.Entries) == 0 || !slices.Equal(after.Plugins, before.Plugins) {
			t.Fatalf("the plugins %v became %v (%v):\n%s", before.Plugins, after.Plugins, after.Err, with)
		}
		if again, err := InsertBackstop(with, netconf.New()); err != nil || !bytes.Equal(again, with) {
			t.Fatalf("a second insert changed the file (%v):\n%s", err, again)
		}
		if got, want := RemoveBackstop(with), RemoveBackstop(list); !bytes.Equal(got, want) {
			t.Fatalf("insert and then remove gave\n%s\nwant\n%s", got, want)
		}
	})
}

// FuzzOwnedCopy checks that the copy of any network loads in a runtime, has that network's plugins and then ours,
// and is known as ours only under its own name.
func FuzzOwnedCopy(f *testing.F) {
	addNodesFiles(f)
	f.Add([]byte(`{"istio-cni.owned-file":"other.conflist","name":"n","plugins":[{"type":"a"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		const name = "02-istio-cni.conflist"
		for _, source := range []File{Parse("a.conflist", data), Parse("a.conf", data)} {
			if source.Kind != List && source.Kind != Single || source.OnlyDropIns || source.Multus != nil {
				continue
			}
			text, err := Own(source, name, netconf.New())
			if err != nil {
				continue
			}
			if _, err := libcni.NetworkConfFromBytes(text); err != nil {
				t.Fatalf("a runtime cannot load the copy: %v\n%s", err, text)
			}
			if own := Parse(name, text); own.Kind != OwnedCopy || len(own.Entries) != 1 || !slices.Equal(own.Plugins, source.Plugins) {
				t.Fatalf("the copy of %v is of kind %v, with %v and %d entries:\n%s", source.Plugins, own.Kind, own.Plugins, len(own.Entries), text)
			}
			if derived := Parse("00-derived.conflist", text); derived.Ours() {
				t.Fatalf("another program's file passes for ours:\n%s", text)
			}
		}
	})
}

// FuzzDropIn checks that text from the Node object and from values stays text in a drop-in.
func FuzzDropIn(f *testing.F) {
	f.Add("containerd://2.1.4", "kube-system")
	f.Add(`","type":"other`, "}\n{")
	f.Fuzz(func(t *testing.T, runtime, namespace string) {
		entry := netconf.New()
		entry.PodNamespace = namespace
		text := DropIn(entry, runtime)
		if loaded, err := libcni.NetworkPluginConfFromBytes(text); err != nil || loaded.Network.Type != netconf.DropInType {
			t.Fatalf("a runtime does not find the plugin (%v) in\n%s", err, text)
		}
		back, err := netconf.Parse(text)
		if err != nil || utf8.ValidString(runtime) && back.ReadBy != runtime || utf8.ValidString(namespace) && back.PodNamespace != namespace {
			t.Errorf("%q and %q read back as %q and %q (%v)", runtime, namespace, back.ReadBy, back.PodNamespace, err)
		}
	})
}
