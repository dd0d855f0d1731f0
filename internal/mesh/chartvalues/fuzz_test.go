package chartvalues

import (
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// FuzzValues checks that a list under cni comes out as it went in, whatever else the values hold.
func FuzzValues(f *testing.F) {
	f.Add("excludeNamespaces: [a, b]\nexclusions: {allowedLevels: pod}", "kube-system")
	f.Add("_internal_defaults_do_not_set: {cni: {excludeNamespaces: {a: [b]}}}\ncni: 1", "x y")
	f.Fuzz(func(t *testing.T, text, item string) {
		docs, err := yamldoc.Parse("values.yaml", []byte(text))
		if err != nil || len(docs) == 0 || !yamldoc.IsMap(docs[0]) {
			return
		}
		values := docs[0]
		for flag := range InValues(values) {
			if paths()[flag] == nil {
				t.Errorf("%q gives the unknown flag %q", text, flag)
			}
		}
		cni := yamldoc.Map()
		yamldoc.Set(cni, "excludeNamespaces", yamldoc.List(yamldoc.String("first"), yamldoc.String(item)))
		yamldoc.Set(values, "cni", cni)
		if got, want := InValues(values)[NamespacesFlag], strings.TrimRight("first,"+item, ", "); got != want {
			t.Errorf("beside %q, the list %q comes out as %q", text, want, got)
		}
	})
}
