package yamldoc

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

func addDocuments(f *testing.F) {
	var large strings.Builder
	for i := range 70 {
		fmt.Fprintf(&large, "key%d: [%d]\n", i, i)
	}
	for _, seed := range []string{
		"kind: Pod\nspec:\n  containers:\n  - name: app # first\n    args: [a, {b: c}]\n---\n? k\n: v\n",
		`{"metadata":{"managedFields":[{"f:a":{},"f:b":{".":{}}}]}}`,
		"a: |\n   indented\n  text\nb: \"\\e[2J\\u202e\"\nc: >\n  folded\n\n  text\n", large.String(),
	} {
		f.Add([]byte(seed))
	}
}

// FuzzCountEntries checks that the count bounds the nodes which the parser builds, since that is what limits its memory.
func FuzzCountEntries(f *testing.F) {
	addDocuments(f)
	f.Fuzz(func(t *testing.T, text []byte) {
		var size func(*yaml.Node) int
		size = func(node *yaml.Node) int {
			nodes := 1
			for _, child := range node.Content {
				nodes += size(child)
			}
			return nodes
		}
		text, err := plainText("a.yaml", text)
		if err != nil {
			return
		}
		roots, _ := parseYAML("a.yaml", text) // then there are none
		nodes := 0
		for _, root := range roots {
			nodes += size(root)
		}
		// The most that one mark can stand for is a list's item that is a map of one key and its value.
		const nodesPerEntry = 4
		if count := countEntries(text); nodes > nodesPerEntry*(count+1) {
			t.Errorf("%q counts as %d entries, and has %d nodes", text, count, nodes)
		}
	})
}

// FuzzDecode checks that Decode gives what the library does, however large a map is.
func FuzzDecode(f *testing.F) {
	addDocuments(f)
	f.Fuzz(func(t *testing.T, text []byte) {
		docs, _ := Parse("a.yaml", text) // then there are none
		for _, doc := range docs {
			var got, want map[string]yaml.Node
			if gotErr, wantErr := Decode(doc, &got), doc.Decode(&want); (gotErr == nil) != (wantErr == nil) || len(got) != len(want) {
				t.Fatalf("%q gives %d keys (%v), want %d (%v)", text, len(got), gotErr, len(want), wantErr)
			}
			for key, value := range want {
				if other := got[key]; other.Kind != value.Kind || other.Value != value.Value {
					t.Errorf("%q has %q at %q, want %q", text, other.Value, key, value.Value)
				}
			}
		}
	})
}

// FuzzWrite checks that any text in a document is written safely for a terminal, and reads back the same.
func FuzzWrite(f *testing.F) {
	for _, seed := range []string{"", "true", " a\nb\n", "\x1b[2J", "a\u202eb\n\tc", "\u2028", `\x1b`, "# no comment"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ToValidUTF8(text, "")
		doc := Map()
		Set(doc, "value", String(text))
		var out bytes.Buffer
		if err := Write(&out, []*yaml.Node{doc}); err != nil {
			t.Fatal(err)
		}
		back, err := Parse("a.yaml", out.Bytes())
		if err != nil || len(back) != 1 || Text(back[0], "value") != text || bytes.ContainsAny(out.Bytes(), "\x1b\r\u009b\u202e") {
			t.Errorf("%q is written as %q (%v)", text, &out, err)
		}
	})
}
