package dataplane

import (
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// ADD notes what FlowsOf says and CHECK looks for that in the kernel, so if the two disagreed, no such pod could start on CRI-O.
func TestTheFlowsOfSettingsAreThoseThatTheirRulesHave(t *testing.T) {
	const all = IPv4Flows | IPv6Flows
	for _, backend := range []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy, netfilter.Nftables} {
		for _, tc := range []struct {
			settings testnet.Settings
			want     Flows
		}{
			{testnet.Settings{capture.DNSCapture: "*", capture.DropInvalid: "true", capture.ExcludeInterfaces: "net1"}, all},
			{testnet.Settings{capture.DualStack: "false", capture.InboundPorts: "80"}, IPv4Flows},
			{testnet.Settings{capture.InterceptionMode: "TPROXY", capture.InboundPorts: "80", capture.OutboundRanges: "2001:db8::/32"}, all &^ OutboundIPv4},
			{testnet.Settings{capture.InterceptionMode: "TPROXY", capture.InboundPorts: "", capture.OutboundRanges: "", capture.OutboundPorts: "80"}, outboundFlows},
			{testnet.Settings{capture.InboundPorts: "", capture.OutboundRanges: "198.51.100.0/24", capture.VirtualInterfaces: "virt0"}, OutboundIPv4},
			{testnet.Settings{capture.ExcludeInboundPorts: "1-65535", capture.ExcludeOutboundRanges: "0.0.0.0/0,::/0"}, all},
			{testnet.Settings{capture.InboundPorts: "", capture.OutboundRanges: ""}, 0},
		} {
			if _, set := tc.settings[capture.DualStack]; !set {
				tc.settings[capture.DualStack] = "true"
			}
			config := testnet.Mesh(t, tc.settings)
			network, err := testnet.NewNetwork(testnet.Empty(t), capture.IPv4, capture.IPv6)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(network.Close)
			netns, err := Open(network.Pod.Path)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { netns.Close() })
			if _, err := netns.Apply(t.Context(), Sidecar{Config: config}, Options{Backends: []netfilter.Backend{backend}}); err != nil {
				t.Fatal(err)
			}
			addrs, err := netns.Addrs()
			if got := FlowsOf(config, addrs); err != nil || got != tc.want {
				t.Errorf("%v: the settings have %v (%v), want %v", tc.settings, got, err, tc.want)
			}
			if got, err := netns.LiveFlows(); err != nil || got != tc.want {
				t.Errorf("%v: the rules on %s have %v (%v), want %v", tc.settings, backend, got, err, tc.want)
			}
		}
	}
}
