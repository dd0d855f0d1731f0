package exclusion

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh"
)

// FuzzPolicy checks that the chart's values mean the same in the plugin's block as in the agent, and that one
// which the agent accepts fails no pod.
func FuzzPolicy(f *testing.F) {
	for _, seed := range [][2]string{{"", ""}, {"namespace,pod", "25, 9000 - 9010"}, {"Pods chart", "192.0.2.0/24"}, {"both", "1234:53"}, {"pod", "veth+"}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, levels, value string) {
		for _, key := range Keys {
			policy, err := ParsePolicy(map[string]string{LevelsFlag: levels, key.Flag: value})
			if err != nil {
				continue
			}
			if slices.ContainsFunc(policy.Allowed, func(level Level) bool { return level != Namespace && level != Pod }) {
				t.Errorf("%q allows %q", levels, policy.Allowed)
			}
			var stored Policy
			text, err := json.Marshal(policy)
			if err != nil || json.Unmarshal(text, &stored) != nil || !reflect.DeepEqual(stored, policy) {
				t.Errorf("%+v is stored as %s (%v)", policy, text, err)
			}
			if invalid := stored.Resolve(mesh.Pod{}, nil).Invalid; len(invalid) > 0 {
				t.Errorf("--%s=%q passes the agent, and fails a pod: %v", key.Flag, value, invalid)
			}
		}
	})
}

// FuzzNamespaceAnnotations checks that what the agent's cache keeps of a Namespace excludes the same as the whole,
// and nothing unless that level is allowed.
func FuzzNamespaceAnnotations(f *testing.F) {
	for _, key := range Keys {
		f.Add(key.Annotation(), " 1234, 5678\n")
	}
	f.Add(Prefix+"excludeOutboundIPRanges", "192.0.2.1 2001:db8::/32")
	f.Add("mesh-capture.io/excludeInterfaces", "net1")
	f.Fuzz(func(t *testing.T, key, value string) {
		whole := map[string]string{key: value}
		for _, policy := range []Policy{{}, {Allowed: []Level{Namespace}}} {
			want, got := policy.Resolve(mesh.Pod{}, whole), policy.Resolve(mesh.Pod{}, policy.KeepOfNamespace(whole))
			if !reflect.DeepEqual(got.Layers, want.Layers) || len(got.Invalid) != len(want.Invalid) || len(got.Warnings) != len(want.Warnings) {
				t.Errorf("under %+v, %q gives %+v, and from the cache %+v", policy, whole, want, got)
			}
			if !policy.Allows(Namespace) && len(want.Layers) > 0 {
				t.Errorf("%q excludes %+v although it is not allowed to", whole, want.Layers)
			}
		}
	})
}
