package iptablescmd

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd/explain"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// eitherMode is a pod with one annotation, which has a sidecar with --injected and is an ambient one with asAmbient.
const (
	eitherMode = `kind: Pod
metadata:
  name: web
  namespace: shop
  annotations:
    %s
spec:
  initContainers: [{name: migrate, securityContext: {runAsUser: 1234}}]
  containers: [{name: app, securityContext: {runAsUser: 1000}}]
`
	asAmbient = "--namespace-labels istio.io/dataplane-mode=ambient"
)

func reportOf(t *testing.T, manifest, args string) explain.Report {
	t.Helper()
	reports := reportsOf(t, manifest, strings.Fields(args)...)
	if len(reports) != 1 {
		t.Fatalf("%s: want one report, got %+v", args, reports)
	}
	return reports[0]
}

func TestEachGoalInTheManualIsMetByItsAnnotation(t *testing.T) {
	manual, err := os.ReadFile(filepath.Join(testenv.RepoRoot(t), "docs/exclusions.md"))
	if err != nil {
		t.Fatal(err)
	}
	const asInit = "--uid 1234 --to 198.51.100.7:"
	for _, tc := range []struct{ annotation, excluded, captured string }{
		{`mesh-capture/excludeOutboundUIDs: "1234"`, asInit + "5432", "--to 198.51.100.7:5432"},
		{`mesh-capture/excludeOutboundUIDPorts: "1234:5432,1234:53"`, asInit + "5432", asInit + "80"},
		{`mesh-capture/excludeInboundPorts: "9090"`, "--inbound 9090", "--inbound 9091"},
		{`mesh-capture/excludeInboundPorts: "30000-30100"`, "--inbound 30100", "--inbound 30101"},
		{`mesh-capture/excludeInboundSourceRanges: "192.0.2.0/24"`, "--inbound 80 --from 192.0.2.9", "--inbound 80 --from 198.51.100.9"},
		{`mesh-capture/excludeOutboundPorts: "5432"`, "--to 198.51.100.7:5432", "--to 198.51.100.7:5433"},
		{`mesh-capture/excludeOutboundIPRanges: "198.51.100.7"`, "--to 198.51.100.7:80", "--to 198.51.100.8:80"},
		{`mesh-capture/excludeInterfaces: "net+"`, "--inbound 80 --interface net1", "--inbound 80"},
		{`traffic.sidecar.istio.io/excludeInboundPorts: "9090"`, "--inbound 9090", "--inbound 9091"},
		{`traffic.sidecar.istio.io/excludeOutboundPorts: "5432"`, asInit + "5432", asInit + "5433"},
		{`traffic.sidecar.istio.io/excludeOutboundIPRanges: "198.51.100.7/32"`, "--to 198.51.100.7:80", "--to 198.51.100.8:80"},
		{`traffic.sidecar.istio.io/excludeInterfaces: "net1"`, "--to 198.51.100.7:80 --interface net1", "--to 198.51.100.7:80"},
		{`traffic.sidecar.istio.io/includeOutboundIPRanges: "10.96.0.0/12"`, "--to 198.51.100.7:80", "--to 10.96.0.7:80"},
		{`traffic.sidecar.istio.io/includeInboundPorts: ""`, "--inbound 80", "--to 198.51.100.7:80"},
	} {
		if !strings.Contains(string(manual), tc.annotation) {
			t.Errorf("the manual does not show %s", tc.annotation)
		}
		key, _, _ := strings.Cut(tc.annotation, ":")
		modes := []string{"--injected"}
		if strings.HasPrefix(key, "mesh-capture/") {
			modes = append(modes, asAmbient)
		}
		for _, mode := range modes {
			manifest, args := fmt.Sprintf(eitherMode, tc.annotation), " --exclusion-levels pod "+mode
			if r := reportOf(t, manifest, tc.excluded+args); r.Trace.Verdict != capture.Direct || !strings.HasPrefix(r.Trace.DecidedBy, key) || len(r.Warnings) > 0 {
				t.Errorf("%s, %s%s: got %+v with the warnings %v", tc.annotation, tc.excluded, args, r.Trace, r.Warnings)
			}
			if r := reportOf(t, manifest, tc.captured+args); r.Trace.Verdict != capture.Redirected {
				t.Errorf("%s, %s%s: got %+v", tc.annotation, tc.captured, args, r.Trace)
			}
		}
	}
}

const excludingNamespace = `kind: Namespace
metadata:
  name: shop
  annotations: {mesh-capture/excludeOutboundPorts: "5432, 9000-9010"}
---
`

func TestExplainNamesEachLevel(t *testing.T) {
	manifest := excludingNamespace + fmt.Sprintf(eitherMode, "mesh-capture/excludeOutboundPorts: 5432")
	const chart = " --exclude-inbound-source-ranges 192.0.2.0/24 --to 198.51.100.7:5432 "
	var all strings.Builder
	for _, args := range []string{"--exclusion-levels namespace,pod --injected --namespace-labels istio-injection=enabled", "--exclusion-levels namespace " + asAmbient} {
		all.WriteString(explained(t, manifest, args+chart).stdout + "\n")
	}
	testenv.Golden(t, "testdata/explain-exclusions.txt", []byte(all.String()))
}

func TestTheMeshsFilesGiveTheChartsExclusions(t *testing.T) {
	const resource = `kind: IstioOperator
spec:
  components: {cni: {enabled: true}}
  values: {cni: {exclusions: {allowedLevels: [pod], excludeInboundPorts: [9090, 9100-9200]}}}
`
	const configMaps = `kind: List
items:
  - {kind: ConfigMap, metadata: {name: istio}, data: {mesh: ""}}
  - {kind: ConfigMap, metadata: {name: istio-cni-config}, data: {EXCLUSION_LEVELS: pod, EXCLUDE_INBOUND_PORTS: "9090,9100-9200"}}
`
	manifest := fmt.Sprintf(eitherMode, "mesh-capture/excludeOutboundPorts: 5432")
	for _, meshFile := range []string{resource, configMaps} {
		path := filepath.Join(t.TempDir(), "mesh.yaml")
		if err := os.WriteFile(path, []byte(meshFile), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := explained(t, manifest, "--injected --strict --mesh-config "+path); got.code != 0 ||
			!strings.Contains(got.stdout, "ports 9090, 9100-9200 are excluded") || !strings.Contains(got.stdout, "ports 5432 are excluded") {
			t.Errorf("got %+v from\n%s", got, meshFile)
		}
		if got := explained(t, manifest, "--injected --strict --exclusion-levels= --mesh-config "+path); got.code != 1 {
			t.Errorf("a flag did not beat the file: %+v", got)
		}
	}
}

func TestWhatFailsAPipeline(t *testing.T) {
	good, bad := fmt.Sprintf(eitherMode, "mesh-capture/excludeOutboundPorts: 5432"), fmt.Sprintf(eitherMode, "mesh-capture/excludeOutboundPorts: mysql")
	for _, tc := range []struct {
		manifest, args string
		code           int
		text           string
	}{
		{good, "--injected --strict --exclusion-levels pod", 0, "ports 5432 are excluded"},
		{good, "--injected --strict", 1, "say so with --exclusion-levels"},
		{good, "--injected --strict --silenced-warnings ExclusionNotAllowed", 0, "captured, because"},
		{bad, "--injected --exclusion-levels pod", 1, "refused, because"},
		{bad, asAmbient + " --exclusion-levels pod", 0, "stays captured"},
		{good, "--injected --exclusion-levels namespace --namespace-annotation mesh-capture/excludeInboundPorts=1,2", 0, "ports 1, 2 are excluded"},
		{good, "--injected --strict --exclusion-levels namespace,pod", 0, "Its Namespace is not among the files"},
		{good, "--exclusion-levels node", 1, "write namespace, pod or both"},
		{good, "--exclude-outbound-uids root", 1, "--exclude-outbound-uids"},
		{good, "--silenced-warnings Misspelt", 1, "--silenced-warnings"},
		{good, "--from 192.0.2.1", 1, "--inbound PORT"},
	} {
		if got := explained(t, tc.manifest, tc.args); got.code != tc.code || !strings.Contains(got.stdout+got.stderr, tc.text) {
			t.Errorf("%s: got %+v, want exit code %d and %q", tc.args, got, tc.code, tc.text)
		}
	}
}

// The flags are what inject gives istio-init, so this also shows that it writes the plugin's rules.
func TestInspectNamesTheLevelBehindEachRule(t *testing.T) {
	manifest := excludingNamespace + strings.Replace(fmt.Sprintf(eitherMode, "sidecar.istio.io/status: '{}'\n    mesh-capture/excludeOutboundUIDPorts: 1234:53"),
		"containers: [{name: app", "containers: [{name: istio-proxy}, {name: app", 1)
	for _, backend := range []string{"--native-nftables", "--force-iptables-binary=nft", "--force-iptables-binary=legacy"} {
		pod := "--network-namespace=" + testnet.NewFixture(t, capture.IPv4).Pod.Path
		if got := run(t, nil, "", pod, backend, "-i*", "-b*", "-d15020,15021,15090", "-o15020",
			"--exclude-outbound-ports=3306,5432,9000-9010", "--exclude-outbound-uid-ports=1234:53"); got.code != 0 {
			t.Fatalf("%+v", got)
		}
		inspect := func(levels string) outcome {
			return run(t, nil, manifest, "inspect", pod, "-f-", "--exclude-outbound-ports=3306", "--exclusion-levels="+levels)
		}
		got := inspect("namespace,pod")
		for port, source := range map[string]string{
			"3306": "# the chart's exclusions.excludeOutboundPorts\n", "5432": "# mesh-capture/excludeOutboundPorts on the namespace\n",
			"1234": "# mesh-capture/excludeOutboundUIDPorts on the pod\n",
		} {
			_, rest, _ := strings.Cut(got.stdout, port)
			if line, _, _ := strings.Cut(rest, "\n"); got.code != 0 || !strings.HasSuffix(line+"\n", source) {
				t.Errorf("%s: the rule with %s does not end in %q: %+v", backend, port, source, got)
			}
		}
		run(t, nil, strings.Replace(manifest, "1234:53", "1234", 1), "inspect", pod, "-f-", "--exclusion-levels=pod").want(t, 1, "every port its UID")
		if got := inspect("namespace"); got.code != 1 || !strings.Contains(got.stdout, "unexpected:") {
			t.Errorf("%s: an exclusion that is no longer allowed gave %+v", backend, got)
		}
	}
}
