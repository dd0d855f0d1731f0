package iptables

import (
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// FuzzParseAmbientRule is FuzzParseRule for ambient mode's chains, masks and zones, in both families and with counters.
func FuzzParseAmbientRule(f *testing.F) {
	config := ambient.Config{DNS: true, VirtualInterfaces: []string{"virt+"}, Probe: ambient.DefaultProbeSources()}
	for _, table := range ambient.Rules(config, capture.IPv4, capture.IPv6) {
		for _, chain := range table.Chains {
			for _, rule := range chain.Rules {
				f.Add(spec(netfilter.Ambient, table.Family, rule), table.Family == capture.IPv6)
			}
		}
	}
	f.Fuzz(func(t *testing.T, text string, isIPv6 bool) {
		family := capture.IPv4
		if isIPv6 {
			family = capture.IPv6
		}
		first := parseRule(netfilter.Ambient, family, capture.Prerouting, "-A PREROUTING"+text)
		if first.Action.Kind == capture.Unknown {
			return
		}
		written := spec(netfilter.Ambient, family, first)
		second := parseRule(netfilter.Ambient, family, capture.Prerouting, "-A PREROUTING -c 3 180"+written)
		if strings.ContainsAny(written, "\n\"") || spec(netfilter.Ambient, family, second) != written || second.Live.Packets != 3 {
			t.Errorf("%q is written as %q, which reads as %+v", text, written, second)
		}
	})
}
