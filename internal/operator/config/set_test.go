package config

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

const setBase = `
spec:
  components: {cni: {enabled: true, k8s: {env: [{name: A, value: a}, {name: B}]}}}
  values: {global: {imagePullSecrets: [first]}}`

var setCases = []struct{ assignment, path, want string }{
	{"tag=1.20", "tag", `"1.20"`},
	{" spec.tag = 007 ", "tag", `"007"`},
	{"values.cni.tag=1.20", "values.cni.tag", `"1.20"`},
	{"values.pilot.tag=1.20", "values.pilot.tag", `"1.20"`},
	{"compatibilityVersion=1.20", "compatibilityVersion", `"1.20"`},
	{"components.cni.enabled=F", "components.cni.enabled", "false"},
	{"values.global.proxy.excludeOutboundPorts=5432", "values.global.proxy.excludeOutboundPorts", `"5432"`},
	{"values.global.proxy.excludeOutboundPorts=1, 9000 - 9010,", "values.global.proxy.excludeOutboundPorts", `"1,9000-9010"`},
	{"values.global.proxy.excludeIPRanges=192.0.2.0/24,198.51.100.0/24", "values.global.proxy.excludeIPRanges", `"192.0.2.0/24,198.51.100.0/24"`},
	{`values.global.proxy.excludeIPRanges=192.0.2.0/24\,198.51.100.0/24`, "values.global.proxy.excludeIPRanges", `"192.0.2.0/24,198.51.100.0/24"`},
	{"values.global.proxy.includeIPRanges=", "values.global.proxy.includeIPRanges", `""`},
	{"values.cni.excludeNamespaces={istio-system, kube-system}", "values.cni.excludeNamespaces", `["istio-system","kube-system"]`},
	{"values.cni.excludeNamespaces=a,123", "values.cni.excludeNamespaces", `["a","123"]`},
	{"values.cni.excludeNamespaces=[a, b]", "values.cni.excludeNamespaces", `["a","b"]`},
	{"values.cni.excludeNamespaces[0]=infra", "values.cni.excludeNamespaces", `["infra"]`},
	{"values.cni.excludeNamespaces={}", "values.cni.excludeNamespaces", `[]`},
	{"values.global.imagePullSecrets=second", "values.global.imagePullSecrets", `["first","second"]`},
	{"values.global.imagePullSecrets={second}", "values.global.imagePullSecrets", `["second"]`},
	{"values.cni.rollingMaxUnavailable=2", "values.cni.rollingMaxUnavailable", `2`},
	{"values.cni.rollingMaxUnavailable=10%", "values.cni.rollingMaxUnavailable", `"10%"`},
	{`values.cni.podAnnotations.example\.com/q=a=b,c="d"`, "values.cni.podAnnotations", `{"example.com/q":"a=b,c=\"d\""}`},
	{`values.cni.podAnnotations.a={"b":1}`, "values.cni.podAnnotations.a", `"{\"b\":1}"`},
	{"meshConfig.defaultConfig.proxyMetadata.ISTIO_META_DNS_CAPTURE=true", "meshConfig.defaultConfig.proxyMetadata", `{"ISTIO_META_DNS_CAPTURE":"true"}`},
	{"components.cni.k8s.env[name:A].value=1", "components.cni.k8s.env[0]", `{"name":"A","value":"1"}`},
	{"components.cni.k8s.env[-1]={name: C, value: 1.0}", "components.cni.k8s.env[2]", `{"name":"C","value":"1.0"}`},
	{"components.cni.k8s.env[name:A]=null", "components.cni.k8s.env", `[{"name":"B"}]`},
	{"components.cni.k8s=null", "components.cni.k8s", "absent"},
	{"components.ingressGateways[0].enabled=false", "components.ingressGateways", `[{"enabled":false,"name":"istio-ingressgateway"}]`},
	{"values.pilot.x=3", "values.pilot.x", "3"},
	{"values.pilot.x=0.5", "values.pilot.x", "0.5"},
	{"values.pilot.x=True", "values.pilot.x", "true"},
	{"values.pilot.x=no", "values.pilot.x", `"no"`},
	{"values.pilot.x={1,b}", "values.pilot.x", `[1,"b"]`},
	{"values.pilot.x={{ .Values.y }}", "values.pilot.x", `"{{ .Values.y }}"`},
}

func TestSet(t *testing.T) {
	for _, tc := range setCases {
		if got := at(t, load(t, Input{Files: files(setBase), Set: []string{tc.assignment}}), tc.path); got != tc.want {
			t.Errorf("%s: got %s, want %s", tc.assignment, got, tc.want)
		}
	}
}

func TestBadSet(t *testing.T) {
	for assignment, want := range map[string]string{
		"tag":                                         "--set tag: has no =",
		"=x":                                          "empty element",
		"component.cni.enabled=true":                  `spec.component: unknown field; did you mean "components"?`,
		"components.cni.enabled=true,tag=1":           "give each assignment its own --set",
		"components.cni=true":                         "must be a map",
		"components.cni.k8s.env.name=x":               "is a list; select an item",
		"components.cni.k8s.env[name:Z].x=1":          "unknown field",
		"components.cni.k8s.env[name:Z].value=1":      "has no item [name:Z]",
		"components.cni.k8s.nodeSelector.a.io/b=c":    `write \. for a dot inside a key`,
		"values.global.proxy.excludeInboundPorts=abc": "--set values.global.proxy.excludeInboundPorts=abc: spec.values.global.proxy.excludeInboundPorts:",
	} {
		if _, err := Load(Input{Files: files(setBase), Set: []string{assignment}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", assignment, err, want)
		}
	}
}

func TestAssignmentsRebuildTheResource(t *testing.T) {
	want := load(t, Input{Files: files(setBase), Set: []string{"profile=demo", "tag=1.20", `values.cni.podAnnotations.a\.b/c=d=e,f`, "values.cni.excludeNamespaces={}"}})
	got := load(t, Input{Set: Assignments(want.Tree["spec"], nil)})
	if diff := cmp.Diff(want.Tree, got.Tree); diff != "" {
		t.Error(diff)
	}
}

func TestComplete(t *testing.T) {
	for typed, want := range map[string][]string{
		"comp":                    {"compatibilityVersion=", "components."},
		"components.cni.en":       {"components.cni.enabled="},
		"components.cni.enabled=": {"components.cni.enabled=true", "components.cni.enabled=false"},
		"values.cni.backend=n":    {"values.cni.backend=nftables"},
		"profile=de":              {"profile=default", "profile=demo"},
		"nothing.":                nil,
	} {
		if diff := cmp.Diff(want, Complete(typed)); diff != "" {
			t.Errorf("%s: %s", typed, diff)
		}
	}
}

// FuzzSet checks that any assignment gives either problems or a resource that loads again unchanged.
func FuzzSet(f *testing.F) {
	for _, tc := range setCases {
		f.Add(tc.assignment, false)
	}
	f.Add("values.cni=x", true)
	f.Add("spec=null", false)
	f.Fuzz(func(t *testing.T, assignment string, force bool) {
		if strings.Contains(assignment, "installPackagePath") {
			t.Skip("it would read the disk")
		}
		cfg, err := Load(Input{Files: files(setBase), Set: []string{assignment}, Force: force, NoProfileFiles: true})
		if err != nil {
			if !errors.As(err, new(Problems)) {
				t.Fatalf("an error with no place: %v", err)
			}
			return
		}
		source, err := FromObject(&unstructured.Unstructured{Object: cfg.Tree})
		if err != nil {
			t.Fatal(err)
		}
		doc, err := source.document()
		if err != nil {
			t.Fatal(err)
		}
		again, err := AsWritten(force, doc)
		if err != nil {
			t.Fatalf("%s does not load again: %v", source.Data, err)
		}
		if before, after := at(t, cfg, "spec"), at(t, again, "spec"); before != after {
			t.Fatalf("loading again changed\n%s to\n%s", before, after)
		}
	})
}
