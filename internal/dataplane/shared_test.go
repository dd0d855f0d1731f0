package dataplane

import (
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func (p pod) remove() {
	p.t.Helper()
	if changed, err := p.netns.Remove(p.t.Context(), Sidecar{Config: capture.DefaultConfig()}); err != nil || !changed {
		p.t.Fatalf("Remove gave %v, %v", changed, err)
	}
}

func TestNativeChainsInIptablesTableHideNothing(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v4), netfilter.IptablesNFT), mesh(t, nil)
	p.apply(c, Complete, true)
	p.Run(`table ip nat {
		chain to_guest { tcp dport { 22, 23 } dnat to 192.0.2.130; }
		chain prerouting { type nat hook prerouting priority -100; jump to_guest; }
	}`, "nft", "-f", "-")
	p.apply(c, Complete, false)
	p.apply(mesh(t, settings{capture.ExcludeOutboundPorts: "3306"}), Replace, true)
	p.WantCaptured(true)
	p.remove()
	if after := p.Run("", "nft", "list", "ruleset"); strings.Contains(after, "ISTIO") || !strings.Contains(after, "dnat to 192.0.2.130") {
		t.Errorf("got:\n%s", after)
	}
}

func TestARuleThatBypassesOursIsFoundAndKept(t *testing.T) {
	for _, backend := range []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy} {
		p, c := open(t, testnet.NewFixture(t, v4), backend), mesh(t, nil)
		p.apply(c, Complete, true)
		p.edit("-t nat -I OUTPUT -d 203.0.113.9 -j ACCEPT", "")
		p.apply(c, Complete, false)
		p.edit("-t nat -I OUTPUT -j RETURN", "")
		if _, err := p.netns.Check(t.Context(), Sidecar{Config: c}); err == nil || !strings.Contains(err.Error(), "-A OUTPUT -j RETURN") {
			t.Errorf("%s: Check gave %v", backend, err)
		}
		p.apply(c, Replace, true)
		p.WantCaptured(true)
		p.remove()
		if after := p.dump(); !strings.Contains(after, "-A OUTPUT -j RETURN\n-A OUTPUT -d 203.0.113.9/32 -j ACCEPT") {
			t.Errorf("%s: the other rules are gone:\n%s", backend, after)
		}
	}
}

func TestIstiosRulesInTheBuiltInChainsGoWithItsChains(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.IptablesNFT)
	p.Run(`*mangle
:ISTIO_INBOUND - [0:0]
-A PREROUTING -i eth0 -j RETURN
-A PREROUTING -p tcp -j ISTIO_INBOUND
-A OUTPUT -p tcp -m connmark --mark 1337 -j CONNMARK --restore-mark
-A OUTPUT -o eth0 -p tcp -m owner --uid-owner 1000 -j MARK --set-xmark 0x4000/0x4000
-A OUTPUT -p tcp -m connmark --mark 0x80000/0xff0000 -j CONNMARK --restore-mark
COMMIT
*nat
:ISTIO_OUTPUT - [0:0]
:ISTIO_REDIRECT - [0:0]
-A PREROUTING -i virt0 -j ISTIO_REDIRECT
-A PREROUTING -i virt0 -j RETURN
-A OUTPUT -o eth0 -j RETURN
-A OUTPUT -d 203.0.113.9 -j RETURN
-A OUTPUT -j ISTIO_OUTPUT
-A ISTIO_OUTPUT -o lo -m owner ! --uid-owner 1337 -j RETURN
COMMIT
`, "iptables-nft-restore")
	p.apply(mesh(t, settings{capture.VirtualInterfaces: "virt0"}), Replace, true)
	p.WantCaptured(true)
	guest := p.Out(v4, 80)
	guest.From = p.Guest
	if got := p.Send(guest); got.Port != 15001 {
		t.Errorf("the guest reached %+v", got)
	}
	p.remove()
	after := p.Run("", "iptables-nft-save")
	for _, others := range []string{"203.0.113.9", "0x4000/0x4000", "0x80000/0xff0000"} {
		if strings.Count(after, "\n-A ") != 3 || !strings.Contains(after, others) {
			t.Fatalf("want only the three rules that are not Istio's:\n%s", after)
		}
	}
}
