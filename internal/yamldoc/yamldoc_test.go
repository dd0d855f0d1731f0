package yamldoc

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

func TestEveryFormReadsAlike(t *testing.T) {
	const clean = "a:\n  b: x/y\n  c: [1, \"😀\"]\n"
	wide := func(order unicode.Endianness, bom unicode.BOMPolicy) string {
		text, _ := unicode.UTF16(order, bom).NewEncoder().String(clean)
		return text
	}
	want := map[string]any{"a": map[string]any{"b": "x/y", "c": []any{1, "😀"}}}
	for name, text := range map[string]string{
		"clean":             clean,
		"CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":               "\ufeff" + clean,
		"BOM after a join":  "# one\n---\n\ufeff" + clean,
		"UTF-16LE":          wide(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE":          wide(unicode.BigEndian, unicode.UseBOM),
		"UTF-16LE, no mark": wide(unicode.LittleEndian, unicode.IgnoreBOM),
		"empty documents":   "---\n# nothing\n---\n" + clean + "---\n...\n",
		"JSON":              "\t{\"a\":{\n\t\"b\":\"x\\/y\",\"c\":[1,\"\\ud83d\\ude00\"]}}",
		"trailing comma":    `{"a": {"b": "x/y", "c": [1, "😀",],}}`,
		"merge key":         "a:\n  <<: [{b: x/y, c: lost}, {b: lost}]\n  c: [1, 😀]\n",
	} {
		t.Run(name, func(t *testing.T) {
			docs, err := Parse("f", []byte(text))
			if err != nil || len(docs) != 1 {
				t.Fatalf("got %d documents, %v", len(docs), err)
			}
			var got map[string]any
			if err := docs[0].Decode(&got); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	laughs := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		laughs += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9))
	}
	for _, tc := range []struct{ name, text, want string }{
		{"duplicate key", "a: 1\nb: 2\na: 3\n", `f:3: duplicate key "a", first on line 1`},
		{"duplicate JSON key", "{\n\"a\": 1,\n\"a\": 2}", `f:3: duplicate key "a", first on line 2`},
		{"tab", "a:\n\tb: 1\n", "f:2: this line is indented with a tab"},
		{"tab after a value", "a:\n  b: x\n\n\tc: 1\n", "f:4: this line is indented with a tab"},
		{"no-break space", "a:\n\u00a0\u00a0b: 1\n", "f:2: this line has a no-break space"},
		{"no-break space after a key", "a:\u00a01\nb: 2\n", "f:1: this line has a no-break space"},
		{"no-break space after the last key", "a:\n  b:\u00a01\n", "f:2: this line has a no-break space"},
		{"code fence", "```yaml\na: 1\n```\n", "f:1: this line is a Markdown code fence"},
		{"bare star", "a: 1\nb: *\n", `f:2: a bare * starts an alias`},
		{"unknown alias", "a: 1\nb: *c\n", "f:2: no anchor &c"},
		{"template", "a: {{ .Values.x }}\n", "f:1: a key must be plain text"},
		{"Latin-1", "a: 1\n# caf\xe9\n", "f:2: byte 0xE9 is not UTF-8"},
		{"binary", "ab\x01", "f:1: holds the control character U+0001"},
		{"cut JSON", "{\"a\": [1,\n", "not valid YAML or JSON"},
		{"many aliases", laughs, "f:6: aliases expand past the limit"},
		{"long aliases", "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a, ", 9) + "]", "f:2: aliases expand past the limit"},
		{"alias loop", "a: &a [*a]", "nests deeper than the limit"},
		{"deep JSON", strings.Repeat("[", 1<<20), "nests deeper than the limit"},
		{"too large", strings.Repeat("#", MaxBytes+1), "f: is larger than the limit of 8 MiB"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if _, err := Parse("f", []byte(tc.text)); err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v, want %s", err, tc.want)
			}
		})
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestReadFileStopsAtTheLimit(t *testing.T) {
	if _, err := ReadFile("-", endless{}); err == nil || !strings.Contains(err.Error(), "<stdin>: is larger") {
		t.Errorf("got %v", err)
	}
}

func TestEditingAnAliasLeavesItsAnchorAlone(t *testing.T) {
	docs, err := Parse("f", []byte("# top\na: &x\n  k: v # why\nb: *x\n"))
	if err != nil {
		t.Fatal(err)
	}
	Set(Ensure(docs[0], "b", "new"), "k", String("w"))
	Remove(Get(docs[0], "b"), "k")
	var out bytes.Buffer
	if err := Write(&out, docs); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff("# top\na:\n  k: v # why\nb:\n  new:\n    k: w\n", out.String()); diff != "" {
		t.Error(diff)
	}
}

func TestStringsStayStringsForKubernetes(t *testing.T) {
	for _, s := range []string{"", "yes", "N", "null", "1.20", "1e3", "10:20", "*", "a: b", "a\n\"b\"\n", "-p", "~", "<<"} {
		var out bytes.Buffer
		if err := Write(&out, []*yaml.Node{List(String(s))}); err != nil {
			t.Fatal(err)
		}
		var got []any
		if err := k8syaml.Unmarshal(out.Bytes(), &got); err != nil || got[0] != s {
			t.Errorf("%q came back as %#v, %v", s, got, err)
		}
	}
}

func TestWriteKeepsEveryText(t *testing.T) {
	lines := []string{"a b", "  deeper", "", "\ttab", "end ", "# no comment"}
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		text := "list:\n- key: " + []string{">2", ">2-", ">2+", "|2", "|2-", "|2+"}[random.IntN(6)] + "\n"
		for range 1 + random.IntN(4) {
			text += "    " + lines[random.IntN(len(lines))] + "\n"
		}
		text += "next: 1\n"
		want, err := k8syaml.YAMLToJSON([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		docs, err := Parse("a.yaml", []byte(text))
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		var out bytes.Buffer
		if err := Write(&out, docs); err != nil {
			t.Fatal(err)
		}
		if got, err := k8syaml.YAMLToJSON(out.Bytes()); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("%q is written as %q, which reads as %s, %v; want %s", text, &out, got, err, want)
		}
	}
}

func TestAnErrorYieldsItsRemedyApartFromItsCause(t *testing.T) {
	_, err := Parse("f", []byte("a; b: 1\na; b: 2\n"))
	if err == nil {
		t.Fatal("a duplicate key was accepted")
	}
	cause, advice := remedy.Split(err)
	if cause != `f:2: duplicate key "a; b", first on line 1` || advice != "merge the two, or put --- between two documents" {
		t.Errorf("%q splits into %q and %q", err, cause, advice)
	}
}
