package invocation

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh"
)

// FuzzContainer checks that any istio-init container gets an outcome with its explanation, and is left as it was.
func FuzzContainer(f *testing.F) {
	f.Add("istio-iptables -p 15001 -z 15006 -u 1337 -m REDIRECT -i * -x $(A) -b * -d 15090,15021,15020", "192.0.2.0/24")
	f.Add("istio-iptables -x $(NODE_IP),$(KUBERNETES_SERVICE_HOST) --redirect-dns -u $(B)", "istio-proxy")
	f.Add("-o $$(A) --dry-run --help", "$(A)")
	f.Add("sh -c x", "")
	f.Fuzz(func(t *testing.T, line, value string) {
		if strings.Contains(line+value, unknownMark) {
			return // no container can have that
		}
		spec := func() mesh.Container {
			return mesh.Container{Args: strings.Split(line, " "), Env: []mesh.EnvVar{
				{Name: "A", Value: value}, {Name: "B", Value: "$(A)"}, {Name: "NODE_IP", ValueFrom: &struct{}{}},
			}}
		}
		given := spec()
		c := ReadContainer(given, nil)
		if !reflect.DeepEqual(given, spec()) {
			t.Error("the container was changed")
		}
		if (c.Outcome == WritesRules) != (c.Reason == "") || (c.Outcome == Fails) != (len(c.Errors) > 0) {
			t.Errorf("the outcome is %q, because %q, with the errors %v", c.Outcome, c.Reason, c.Errors)
		}
		if len(c.Assumptions) > maxAssumptions || slices.ContainsFunc(append(c.Assumptions, c.Reason), isUnknown) {
			t.Errorf("it says %q, and assumes %q", c.Reason, c.Assumptions)
		}
	})
}

// FuzzExpand checks the kubelet's two rules: $$ keeps text as it is, and a variable's value is not expanded again.
func FuzzExpand(f *testing.F) {
	for _, seed := range []string{"", "$(A)", "$$(A)$", "$(B_SERVICE_HOST)", "$($(A))"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if len(text) > maxExpansion {
			return
		}
		env := newEnvironment(mesh.Container{Env: []mesh.EnvVar{{Name: "A", Value: strings.ReplaceAll(text, "$", "$$")}}})
		if got, want := env.expand("<$(A)>$(UNSET)"), "<"+text+">$(UNSET)"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
