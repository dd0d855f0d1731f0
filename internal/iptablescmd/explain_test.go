package iptablescmd

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd/explain"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const deployment = `apiVersion: apps/v1
kind: Deployment
metadata: {name: cart, namespace: shop}
spec:
  template:
    metadata:
      annotations:
        sidecar.istio.io/status: "{}"
        traffic.sidecar.istio.io/excludeOutboundPorts: "5432"
        traffic.sidecar.istio.io/includeOutbondPorts: "8443"
    spec:
      containers:
        - {name: app, securityContext: {runAsUser: 1000}}
        - {name: istio-proxy, env: [{name: ISTIO_META_DNS_CAPTURE, value: "true"}]}
`

func explained(t *testing.T, manifest, args string) outcome {
	return run(t, nil, manifest, append([]string{"explain", "-f", "-"}, strings.Fields(args)...)...)
}

func TestEveryFormOfAManifestIsExplainedAlike(t *testing.T) {
	const args = "--to 198.51.100.7:5432 --rules"
	clean := explained(t, deployment, args)
	testenv.Golden(t, "testdata/explain.txt", []byte(clean.stdout))
	for name, manifest := range map[string]string{
		"CRLF and a BOM":    "\ufeff" + strings.ReplaceAll(deployment, "\n", "\r\n"),
		"comments":          "# top\n" + strings.ReplaceAll(deployment, "\n", " # note\n"),
		"empty documents":   "---\n---\n# nothing\n---\n" + deployment + "---\n",
		"unquoted scalars":  strings.NewReplacer(`"5432"`, "5432", `"8443"`, "8443", `"true"`, "true").Replace(deployment),
		"beside other kind": "kind: Service\nmetadata: {name: cart}\n---\n" + deployment,
		"in a List":         "kind: List\nitems:\n- " + strings.ReplaceAll(deployment, "\n", "\n  "),
	} {
		if got := explained(t, manifest, args); got != clean {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestATraceNamesWhatDecided(t *testing.T) {
	for args, want := range map[string]explain.Trace{
		"--to 198.51.100.7:80":                         {Verdict: capture.Redirected, ProxyPort: 15001, DecidedBy: "traffic.sidecar.istio.io/includeOutboundIPRanges (default)"},
		"--to 198.51.100.7:5432":                       {Verdict: capture.Direct, DecidedBy: "traffic.sidecar.istio.io/excludeOutboundPorts"},
		"--to 198.51.100.7:80 --uid 1337":              {Verdict: capture.Direct, DecidedBy: "runAsUser on istio-proxy"},
		"--to 198.51.100.7:53 --udp":                   {Verdict: capture.Redirected, ProxyPort: 15053, DecidedBy: "ISTIO_META_DNS_CAPTURE on istio-proxy"},
		"--to [2001:db8::7]:80":                        {Verdict: capture.Direct, DecidedBy: "ISTIO_DUAL_STACK on istio-proxy"},
		"--to [2001:db8::7]:80 --pod-ip 2001:db8::2":   {Verdict: capture.Redirected, ProxyPort: 15001, DecidedBy: "traffic.sidecar.istio.io/includeOutboundIPRanges (default)"},
		"--inbound 8080":                               {Verdict: capture.Redirected, ProxyPort: 15006, DecidedBy: "traffic.sidecar.istio.io/includeInboundPorts (default)"},
		"--inbound 15021":                              {Verdict: capture.Direct, DecidedBy: "traffic.sidecar.istio.io/excludeInboundPorts (default)"},
		"--inbound 8080 --exclude-namespaces a,\tshop": {Verdict: capture.Direct},
	} {
		var reports []explain.Report
		got := run(t, nil, deployment, append([]string{"explain", "-f", "-", "-o", "json"}, strings.Split(args, " ")...)...)
		if err := json.Unmarshal([]byte(got.stdout), &reports); err != nil || len(reports) != 1 || reports[0].Trace == nil {
			t.Fatalf("%s: %v: %+v", args, err, got)
		}
		if trace := reports[0].Trace; trace.Verdict != want.Verdict || trace.ProxyPort != want.ProxyPort || trace.DecidedBy != want.DecidedBy {
			t.Errorf("%s: got %+v", args, trace)
		}
	}
}

func TestExplainGatesAPipeline(t *testing.T) {
	uninjected := strings.Replace(deployment, `sidecar.istio.io/status: "{}"`, "", 1)
	explained(t, uninjected, "").want(t, 0, "skipped", "--injected", "did you mean traffic.sidecar.istio.io/includeOutboundPorts")
	explained(t, uninjected, "--injected").want(t, 0, "captured, because")
	explained(t, uninjected, "--strict").want(t, 1, "--strict")
	explained(t, strings.Replace(deployment, "5432", "pg", 1), "").want(t, 1, "refused", `excludeOutboundPorts: "pg"`)
	explained(t, strings.Replace(uninjected, "5432", "pg", 1), "-o json").want(t, 1, `excludeOutboundPorts: \"pg\"`)
	explained(t, "kind: Service", "").want(t, 1, "holds no pod")
	explained(t, deployment, "--to cart:80").want(t, 1, `"cart:80"`, "like 10.96.0.7:80")
	explained(t, deployment, "--udp").want(t, 1, "add --to")
	explained(t, deployment, "-o yaml").want(t, 1, "text or json")
}

func TestInspectShowsCountersAndDifferences(t *testing.T) {
	for backend, tamper := range map[string][]string{
		"--force-iptables-binary=nft":    {"iptables-nft", "-t", "nat", "-R", "ISTIO_OUTPUT", "1", "-p", "tcp", "--dport", "443", "-j", "RETURN"},
		"--force-iptables-binary=legacy": {"iptables-legacy", "-t", "nat", "-R", "ISTIO_OUTPUT", "1", "-p", "tcp", "--dport", "443", "-j", "RETURN"},
		"--native-nftables":              {"nft", "flush chain ip istio-proxy-nat ISTIO_OUTPUT; add rule ip istio-proxy-nat ISTIO_OUTPUT tcp dport 443 return"},
	} {
		f := testnet.NewFixture(t, capture.IPv4)
		inspect := func(args ...string) outcome {
			return run(t, nil, deployment, append([]string{"inspect", "--network-namespace", f.Pod.Path}, args...)...)
		}
		inspect().want(t, 0, "no capture rules")
		inspect("-f", "-").want(t, 1, "NOT what the pod should have")
		run(t, nil, "", append(strings.Fields("-i * -b * -d 15020,15021,15090 -o 5432 --redirect-dns --capture-all-dns --network-namespace"), f.Pod.Path, backend)...).want(t, 0)
		for range 3 {
			f.Send(f.In(capture.IPv4, 15020))
		}

		var seen explain.Inspection
		if err := json.Unmarshal([]byte(inspect("-f", "-", "-o", "json").stdout), &seen); err != nil || !seen.Comparison.Matches {
			t.Fatalf("%s: %v: %+v", backend, err, seen)
		}
		var hits uint64
		for _, rule := range seen.Rules {
			if strings.HasPrefix(rule.Source, "traffic.sidecar.istio.io/excludeInboundPorts") {
				hits += rule.Packets
			}
		}
		if hits != 3 {
			t.Errorf("%s: the excluded ports have %d hits in %+v", backend, hits, seen.Rules)
		}

		f.Run("", tamper[0], tamper[1:]...)
		got := inspect("-f", "-")
		_, differences, _ := strings.Cut(got.stdout, "missing:")
		missing, unexpected, _ := strings.Cut(differences, "unexpected:")
		if got.code != 1 || !strings.Contains(missing, "dport 5432") || !strings.Contains(unexpected, "dport 443") {
			t.Errorf("%s: got %+v", backend, got)
		}
	}
	run(t, nil, "", "inspect", "web").want(t, 1, "like shop/web")
	run(t, env{"CNI_AGENT_RUN_DIR": t.TempDir()}, "", "inspect", "shop/web").want(t, 1, "agent does not answer", "istio-cni-node pod")
}

func TestExplainShowsFewOfAHugePodsMistakes(t *testing.T) {
	const status = `        sidecar.istio.io/status: "{}"` + "\n"
	var annotations strings.Builder
	annotations.WriteString(`        sidecar.istio.io/status: '{"initContainers":["istio-init"]}'` + "\n")
	for i := range 8000 {
		fmt.Fprintf(&annotations, "        traffic.sidecar.istio.io/k%d: x\n", i)
	}
	got := explained(t, strings.Replace(deployment, status, annotations.String(), 1), "").stdout
	for text, want := range map[string]int{"captured, because": 1, "did you mean": 5, "the rest are not shown": 1, "lists istio-init, but": 1, "Warning:": 7} {
		if strings.Count(got, text) != want {
			t.Errorf("want %q %d times in:\n%.2000s", text, want, got)
		}
	}
}
