package docs_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// blockFields is every field of the plugin's block in the CNI configuration.
func blockFields() inventory {
	actual := inventory{}
	for field := range reflect.TypeFor[netconf.Entry]().Fields() {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "-" {
			actual[name] = thing{}
		}
	}
	return actual
}

func TestTheBlockInTheManualIsOneThatTheAgentWrites(t *testing.T) {
	blocks := parseMarkdown(repoFile(t, "docs/reference/plugin.md")).fenced["json"]
	if len(blocks) == 0 {
		t.Fatal("docs/reference/plugin.md has no json block")
	}
	chart := decodeYAML[struct {
		ExcludeNamespaces         []string
		Backend, PodLookupTimeout string
	}](t, "deployments/charts/istio-cni/files/defaults.yaml")
	entry := netconf.New()
	entry.ExcludeNamespaces, entry.Backend, entry.LookupTimeout = chart.ExcludeNamespaces, chart.Backend, chart.PodLookupTimeout
	entry.PodNamespace = "istio-system"
	written, err := json.Marshal(entry)
	if err != nil {
		t.Fatal(err)
	}
	var shown struct{ Plugins []map[string]any }
	if err := json.Unmarshal([]byte(blocks[0]), &shown); err != nil || len(shown.Plugins) == 0 {
		t.Fatalf("the first json block is not a list of plugins (%v)", err)
	}
	var want map[string]any
	if err := json.Unmarshal(written, &want); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, shown.Plugins[len(shown.Plugins)-1]); diff != "" {
		t.Errorf("-written +shown:\n%s", diff)
	}
}
