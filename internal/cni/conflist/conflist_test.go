package conflist

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

func insert(t *testing.T, list string) string {
	t.Helper()
	out, err := Insert([]byte(list), netconf.New())
	if err != nil {
		t.Fatalf("Insert(%q): %v", list, err)
	}
	return string(out)
}

func FuzzSplice(f *testing.F) {
	samples, _ := filepath.Glob("../../agent/install/testdata/net.d/*/*.conf*")
	if len(samples) == 0 {
		f.Fatal("the sample configurations are missing")
	}
	for _, path := range samples {
		data, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
	}
	for _, odd := range []string{
		`{"name":"n","plugins":[{"type":"a"}]}`,
		"{\r\n\t\"name\": \"n\",\r\n\t\"plugins\": [\r\n\t\t{\r\n\t\t\t\"type\": \"a\"\r\n\t\t}\r\n\t]\r\n}\r\n",
		`{"x":{"plugins":[1]},"note":"\"plugins\":[]]","name":"n","plugins" : [ {"type":"a","plugins":[{"type":"istio-cni"}]} , {"type":"b"} ] }`,
		`{"plugins":[{"type":"a"}],"name":"n","plu\u0067ins":[{"type":"b"}],"Plugins":[]}`,
		`{"name":"n","plugins":[{"type":"istio-cni"},{"type":"a"},{"type":"istio\u002dcni"},{"type":"b"}]}`,
		`{"name":"n","big":12345678901234567890,"plugins":[1,null,"x"]}`,
	} {
		f.Add([]byte(odd))
	}
	f.Fuzz(func(t *testing.T, list []byte) {
		original := bytes.Clone(list)
		before := Parse("a.conflist", list)
		if before.Multus != nil {
			return // FuzzMultus
		}
		with, err := Insert(list, netconf.New())
		if err != nil {
			if before.Kind == List && !before.OnlyDropIns {
				t.Fatalf("a list that loads was refused: %v", err)
			}
			return
		}
		if !bytes.Equal(list, original) {
			t.Fatal("the input was changed")
		}
		after := Parse("a.conflist", with)
		if !json.Valid(with) || len(after.Entries) != 1 || after.Kind != before.Kind {
			t.Fatalf("want a file of kind %v with one entry, got kind %v:\n%s", before.Kind, after.Kind, with)
		}
		if again, err := Insert(with, netconf.New()); err != nil || !bytes.Equal(again, with) {
			t.Fatalf("a second insert changed the file (%v):\n%s", err, again)
		}
		want := list
		if len(before.Entries) > 0 {
			want, _ = Remove(list)
		}
		if got, err := Remove(with); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("insert then remove gave (%v)\n%s\nwant\n%s", err, got, want)
		}
	})
}

func TestTheBlockIsLaidOutLikeItsNeighbour(t *testing.T) {
	for list, want := range map[string]string{
		`{"plugins":[{"type":"a"}]}`:                             `{"type":"a"},{"name":"istio-cni",`,
		"{\"plugins\":[\n    {\n        \"type\":\"a\"\n    }]}": "    },\n    {\n        \"name\": \"istio-cni\",\n",
		"{\"plugins\":[\r\n\t{\r\n\t\t\"type\":\"a\"\r\n\t}]}":   "\t},\r\n\t{\r\n\t\t\"name\": \"istio-cni\",\r\n",
	} {
		if got := insert(t, list); !strings.Contains(got, want) {
			t.Errorf("got %q, want it to contain %q", got, want)
		}
	}
}

func TestABlockThatOthersMovedOrReformattedIsLeftAlone(t *testing.T) {
	var list map[string][]any
	if err := json.Unmarshal([]byte(insert(t, `{"plugins":[{"type":"a"}]}`)), &list); err != nil {
		t.Fatal(err)
	}
	list["plugins"] = append(list["plugins"], map[string]string{"type": "later"})
	theirs := string(marshal(list, "", "   "))
	if got := insert(t, theirs); got != theirs {
		t.Errorf("it was rewritten:\n%s", got)
	}
}

func TestABlockAheadOfThePrimaryCNIMovesBehindIt(t *testing.T) {
	got := insert(t, `{"plugins":[`+string(marshal(netconf.New(), "", ""))+`,{"type":"a"}]}`)
	if want := insert(t, `{"plugins":[{"type":"a"}]}`); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestParse(t *testing.T) {
	for _, tc := range []struct {
		name, data string
		want       Kind
	}{
		{"a.conflist", `{"name":"n","plugins":[{"type":"a"}]}`, List},
		{"a.conflist", `{"name":"n","plugins":[{"type":"a"},{"type":"istio-cni","capabilities":7}]}`, List},
		{"a.conflist", `{"name":"n","plugins":[{"type":"multus"}]}`, List},
		{"a.conflist", `{"name":"n"}`, List},
		{"a.conflist", `{"name":"n","loadOnlyInlinedPlugins":true}`, Damaged},
		{"a.conflist", `{"name":"n","plugins":[{"type":"istio-cni"}]}`, Standalone},
		{"a.conflist", `{"name":"n","plugins":[]}`, Damaged},
		{"a.conflist", `{"name":"n","plugins":[{}]}`, Damaged},
		{"a.conflist", `{"plugins":[{"type":"a"}]}`, Damaged},
		{"a.conflist", `{"name":"n","plugins":[{"type":"a"}]} x`, Damaged},
		{"a.conf", `{"name":"n","type":"a"}`, Single},
		{"a.json", `{"name":"n","type":"a"}`, Single},
		{"a.conf", `{"name":"n","type":"multus-shim"}`, Multus},
		{"a.conf", `{"name":"n","type":"istio-cni"}`, Standalone},
		{"a.conf", `{"name":"n","plugins":[{"type":"a"}]}`, Damaged},
		{"a.conf", " \n", Damaged},
		{"a-istio-cni.conflist", `{"istio-cni.generated-from":"a.conf", cut`, Sibling},
		{"02-istio-cni.conflist", `{"name":"n","plugins":[{"type":"a"}]}`, List},
	} {
		if got := Parse(tc.name, []byte(tc.data)); got.Kind != tc.want || (got.Err != nil) != (tc.want == Damaged) {
			t.Errorf("%s %s: got kind %v (%v), want %v", tc.name, tc.data, got.Kind, got.Err, tc.want)
		}
	}
}

func TestGeneratedFilesLoad(t *testing.T) {
	single := Parse("10-a.json", []byte(`{"cniVersion":"0.4.0","name":"net","type":"a","mtu":12345678901234567890}`))
	text, err := Wrap(single, netconf.New())
	if err != nil {
		t.Fatal(err)
	}
	list, err := libcni.NetworkConfFromBytes(text)
	if err != nil || list.Name != "net" || list.CNIVersion != "0.4.0" || len(list.Plugins) != 2 || !bytes.Contains(text, []byte("12345678901234567890")) {
		t.Errorf("the sibling is not the same network (%v):\n%s", err, text)
	}
	if name := SiblingName(single.Name); name >= single.Name || Parse(name, text).Kind != Sibling {
		t.Errorf("%s is not a sibling that sorts before %s", name, single.Name)
	}
	if _, err := libcni.NetworkConfFromBytes(Alone("a.conflist", netconf.New())); err != nil {
		t.Error(err)
	}
	if conf, err := libcni.NetworkPluginConfFromBytes(Alone("a.conf", netconf.New())); err != nil || conf.Network.CNIVersion != "0.3.1" {
		t.Errorf("the standalone file: %+v, %v", conf, err)
	}
}
