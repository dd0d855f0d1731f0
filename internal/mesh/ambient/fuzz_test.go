package ambient

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// FuzzSelectors checks that selectors match as Kubernetes' do, in the agent and after their way to the plugin as JSON.
func FuzzSelectors(f *testing.F) {
	standard, err := json.Marshal(DefaultSelectors())
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(standard), ModeLabel, "ambient")
	f.Add(string(standard), ModeLabel, "none")
	f.Add("- podSelector:\n    matchExpressions:\n    - {key: a, operator: DoesNotExist}\n    - {key: b, operator: In, values: [c, '']}", "b", "")
	f.Add("[{namespaceSelector: {matchLabels: {a: true}, matchExpressions: [{key: a, operator: Exists}]}}]", "a", "true")
	f.Add("[{podSelector: {matchLabel: {a: b}}}]", "a", "b")
	f.Fuzz(func(t *testing.T, text, key, value string) {
		selectors, err := ParseSelectors(text)
		if err != nil {
			return
		}
		var inPlugin Selectors
		wire, err := json.Marshal(selectors)
		if err != nil || json.Unmarshal(wire, &inPlugin) != nil || len(inPlugin) != len(selectors) {
			t.Fatalf("%q reaches the plugin as %s (%v)", text, wire, err)
		}
		var inKubernetes []struct{ PodSelector, NamespaceSelector metav1.LabelSelector }
		if err := json.Unmarshal(wire, &inKubernetes); err != nil {
			t.Fatal(err)
		}
		compare := func(ours, plugins LabelSelector, theirs metav1.LabelSelector) {
			reference, err := metav1.LabelSelectorAsSelector(&theirs)
			if err != nil {
				return // it names a label that no object can have
			}
			for _, set := range []labels.Set{nil, {key: value}, ours.MatchLabels} {
				if want := reference.Matches(set); ours.Matches(set) != want || plugins.Matches(set) != want {
					t.Errorf("%v matches %v in Kubernetes: %v", ours, set, want)
				}
			}
		}
		for i, pair := range selectors {
			compare(pair.Pod, inPlugin[i].Pod, inKubernetes[i].PodSelector)
			compare(pair.Namespace, inPlugin[i].Namespace, inKubernetes[i].NamespaceSelector)
		}
	})
}

// FuzzAnnotations checks that no value keeps a pod out of the mesh, reaches a rule as text, or changes on the agent's socket.
func FuzzAnnotations(f *testing.F) {
	for _, seed := range []string{"", "true", " False\n", "maybe\x1b[2J", "virt0, veth+\n+", "eth0 -j ACCEPT\n-A OUTPUT", strings.Repeat("a,b,", 100)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		for _, key := range []string{DNSCapture, BypassInboundCapture, RerouteVirtualInterfaces} {
			pod := mesh.Pod{Metadata: mesh.Metadata{Namespace: "shop", Labels: map[string]string{ModeLabel: "ambient"}, Annotations: map[string]string{key: value}}}
			decision := Decide(pod, mesh.Namespace{}, DefaultSettings())
			if !decision.Enrol {
				t.Fatalf("%s=%q keeps the pod out, because %s", key, value, decision.Reason)
			}
			names := decision.Config.VirtualInterfaces
			if len(names) > maxVirtualInterfaces || slices.ContainsFunc(names, func(name string) bool { return strings.ContainsAny(name, " \t\n\"'\\;#$,") }) {
				t.Errorf("%s=%q would put %q into rules", key, value, names)
			}
			for _, w := range decision.Warnings {
				if w.Remedy == "" || !utf8.ValidString(w.Message) || strings.ContainsFunc(w.Message, unicode.IsControl) || len(w.Message) > 1024 {
					t.Errorf("%s=%q gives the warning %+q", key, value, w.Message)
				}
			}
			var back Config
			wire, err := json.Marshal(decision.Config)
			if err != nil || json.Unmarshal(wire, &back) != nil || !reflect.DeepEqual(Rules(back, capture.IPv4), Rules(decision.Config, capture.IPv4)) {
				t.Errorf("%s=%q gives other rules after being sent as %s (%v)", key, value, wire, err)
			}
		}
	})
}
