package conflist

import (
	"bytes"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

func FuzzMultus(f *testing.F) {
	for _, network := range []string{
		`{"name":"n","plugins":[{"type":"a"}]}`,
		"{\r\n\t\"name\": \"n\",\r\n\t\"type\": \"a\"\r\n}",
		`{"name":"n","plugins":[{"type":"istio-cni"},{"type":"a"}]}`,
		`{"name":"n","plugins":[]}`, `{"name":7,"type":"a"}`, `7`, `{}`,
	} {
		f.Add([]byte(` {"type":"multus","x":{"delegates":[1]},"delegates" : [ ` + network + ` , {"type":"b"}]}` + "\n"))
	}
	f.Add([]byte(`{"type":"multus","delegates":7,"clusterNetwork":7}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		before := Parse("a.conf", text)
		if before.Multus == nil || !before.Multus.Embeds {
			if !bytes.Equal(RemoveFromEmbedded(before), text) {
				t.Fatal("a file that embeds nothing was changed")
			}
			return
		}
		with, err := InsertInEmbedded(before, netconf.New())
		if err != nil {
			return
		}
		after := Parse("a.conf", with)
		if after.Kind != Multus || len(after.Entries) != 1 {
			t.Fatalf("want Multus's file with one entry, got %+v", after)
		}
		if again, err := InsertInEmbedded(after, netconf.New()); err != nil || !bytes.Equal(again, with) {
			t.Fatalf("a second insert changed the file (%v):\n%s", err, again)
		}
		if got, want := RemoveFromEmbedded(after), RemoveFromEmbedded(before); !bytes.Equal(got, want) {
			t.Fatalf("insert then remove gave\n%s\nwant\n%s", got, want)
		}
	})
}
