package migrate

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/operator/config"
)

func one(text string) []File {
	return []File{{Source: config.Source{Name: "values.yaml", Data: []byte(text)}}}
}

func expectSpec(t *testing.T, files []File, spec string, warnings ...string) {
	t.Helper()
	cfg, err := Convert(files, false)
	if err != nil {
		t.Fatal(err)
	}
	var want map[string]any
	if err := yaml.Unmarshal([]byte(spec), &want); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, cfg.Tree["spec"]); diff != "" {
		t.Error(diff)
	}
	if !cmp.Equal(warnings, cfg.Warnings, cmp.Comparer(func(a, b string) bool { return strings.HasPrefix(a, b) || strings.HasPrefix(b, a) })) {
		t.Errorf("got the warnings %q, want %q", cfg.Warnings, warnings)
	}
}

func TestIstiosValues(t *testing.T) {
	expectSpec(t, one(`
global: {hub: example.com/istio, tag: 1.20, proxy: {excludeOutboundPorts: 5432}}
revision: ""
istio_cni: {enabled: true}
cni: {enabled: false, namespace: kube-system, chained: true}
pilot: {enabled: true, autoscaleEnabled: false}
gateways: {enabled: true, istio-egressgateway: {enabled: true, type: ClusterIP}}
meshConfig: {accessLogFile: /dev/stdout}
prometheus: {enabled: true}`), `
hub: example.com/istio
tag: "1.20"
meshConfig: {accessLogFile: /dev/stdout}
components:
  cni: {enabled: true, namespace: kube-system}
  pilot: {enabled: true}
  egressGateways: [{name: istio-egressgateway, enabled: true}]
values:
  cni: {chained: true}
  global: {proxy: {excludeOutboundPorts: "5432"}}
  pilot: {autoscaleEnabled: false}
  gateways: {istio-egressgateway: {type: ClusterIP}}`, "values.yaml:9: prometheus is left out")
}

func TestACNIChartsOwnValues(t *testing.T) {
	expectSpec(t, one("USER-SUPPLIED VALUES:\nhub: example.com/istio\ntag: 1.30\ncniBinDir: /bin\nrevision: a\nglobal: {platform: k3s}"), `
profile: cni
revision: a
components: {cni: {enabled: true}}
values: {cni: {hub: example.com/istio, tag: "1.30", cniBinDir: /bin}, global: {platform: k3s}}`, "values.yaml:2: the CNI's hub is kept")
	expectSpec(t, one("defaults: {cni: {chained: false}}"), "{components: {cni: {enabled: true}}, values: {cni: {chained: false}}}")
}

const controlPlane = "apiVersion: install.istio.io/v1alpha2\nkind: IstioControlPlane\nspec:\n"

func TestControlPlane(t *testing.T) {
	expectSpec(t, one(controlPlane+`  profile: demo
  tag: 1.40
  defaultNamespace: mesh
  policy: {enabled: true}
  cni:
    enabled: true
    components:
      namespace: kube-system
      cni: {k8s: {priorityClassName: high}}
  trafficManagement:
    enabled: false
    components:
      pilot: {enabled: true}
      proxy: {}
  gateways:
    enabled: true
    components:
      ingressGateway: {enabled: false, namespace: edge}`), `
profile: demo
tag: "1.40"
namespace: mesh
components:
  cni: {enabled: true, namespace: kube-system, k8s: {priorityClassName: high}}
  pilot: {enabled: false}
  ingressGateways: [{name: istio-ingressgateway, enabled: false, namespace: edge}]
values: {global: {istioNamespace: mesh}}`, "values.yaml:7: policy is left out", "values.yaml:17: trafficManagement.components.proxy is left out")

	for _, off := range []string{"{components: {cni: {enabled: true}}}", "{enabled: true, components: {cni: {enabled: false}}}"} {
		expectSpec(t, one(controlPlane+"  cni: "+off), "components: {cni: {enabled: false}}")
	}
}

func TestDirectory(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, fstest.MapFS{
		"Chart.yaml":               {},
		"values.yaml":              {Data: []byte("{global: {tag: top}, pilot: {image: top}}")},
		"global.yaml":              {Data: []byte("global: {hub: shared, tag: shared}")},
		"other.yaml":               {Data: []byte("ignored: true")},
		"charts/pilot/values.yaml": {Data: []byte("{image: sub, sidecar: true}")},
	}); err != nil {
		t.Fatal(err)
	}
	files, err := Find(dir)
	if err != nil {
		t.Fatal(err)
	}
	expectSpec(t, files, "{hub: shared, tag: top, values: {pilot: {image: top, sidecar: true}}}")
}

func TestMistakesKeepTheirLines(t *testing.T) {
	for text, want := range map[string]string{
		"cni:\n  chained: true\n  cniBinDr: /x": `values.yaml:3: spec.values.cni.cniBinDr: unknown field; did you mean "cniBinDir"?`,
		"global:\n  tag: a/b":                   "values.yaml:2: spec.tag:",
		"apiVersion: v1\nkind: Pod":             "values.yaml:1: this is a Pod",
		controlPlane + "  hubb: x":              `values.yaml:4: spec.hubb: unknown field; did you mean "hub"?`,
		"USER-SUPPLIED VALUES:\r\nnull\r\n":     "profile dump cni",
		"null\n":                                "profile dump cni",
		"# nothing":                             "no values",
	} {
		if _, err := Convert(one(text), false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
	if _, err := Convert(one("cni: {future: 1}"), true); err != nil {
		t.Errorf("with force: %v", err)
	}
}
