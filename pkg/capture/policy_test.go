package capture

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
)

func meshWith(t testing.TB, extra settings) Config {
	all := settings{InboundPorts: "*", OutboundRanges: "*"}
	maps.Copy(all, extra)
	return configOf(t, all)
}

func leaving(id uint32, to string) Packet {
	return Packet{Protocol: TCP, Dest: netip.MustParseAddrPort(to), Interface: "eth0", UID: id, GID: id}
}

func arriving(port uint16) Packet {
	return Packet{Inbound: true, Protocol: TCP, Dest: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.2"), port), Interface: "eth0"}
}

func on(link string, p Packet) Packet { p.Interface = link; return p }
func udp(p Packet) Packet             { p.Protocol = UDP; return p }

func TestWhereConnectionsGo(t *testing.T) {
	const service, self = "198.51.100.7:80", "192.0.2.2:80"
	direct, outbound, inbound := Verdict{Fate: Direct}, Verdict{Redirected, 15001}, Verdict{Redirected, 15006}
	transparent, dns := Verdict{TProxied, 15006}, Verdict{Redirected, 15053}
	invalid, rootProxy := arriving(80), on("lo", leaving(0, self))
	invalid.State, rootProxy.GID = Invalid, 1337
	for _, tc := range []struct {
		name     string
		settings settings
		packet   Packet
		want     Verdict
		cause    Setting
	}{
		{"the app is captured", nil, leaving(1000, service), outbound, OutboundRanges},
		{"the proxy is not", nil, leaving(1337, service), direct, ProxyUIDs},
		{"UDP is not", nil, udp(leaving(1000, service)), direct, ""},
		{"nor is a family without rules", nil, leaving(1000, "[2001:db8::7]:80"), direct, DualStack},
		{"the app reaches itself", nil, on("lo", leaving(1000, self)), direct, OutboundRanges},
		{"unless loopback is included", settings{OutboundRanges: "127.0.0.0/8,192.0.2.0/24"}, on("lo", leaving(1000, self)), outbound, OutboundRanges},
		{"which a range that merely covers it does not do", settings{OutboundRanges: "0.0.0.0/0"}, on("lo", leaving(1000, self)), direct, OutboundRanges},
		{"the proxy's call to its pod is inbound", nil, on("lo", leaving(1337, self)), inbound, ProxyUIDs},
		{"exclusion beats the wildcard", settings{ExcludeOutboundRanges: "198.51.100.0/24"}, leaving(1000, service), direct, ExcludeOutboundRanges},
		{"and an included port", settings{OutboundRanges: "", OutboundPorts: "80", ExcludeOutboundPorts: "70-90"}, leaving(1000, service), direct, ExcludeOutboundPorts},
		{"a port adds to the ranges", settings{OutboundRanges: "203.0.113.0/24", OutboundPorts: "80"}, leaving(1000, service), outbound, OutboundPorts},
		{"an address outside the ranges is left", settings{OutboundRanges: "203.0.113.0/24"}, leaving(1000, service), direct, OutboundRanges},
		{"only included groups are captured", settings{OwnerGroups: "2000,3000"}, leaving(1000, service), direct, OwnerGroups},
		{"an included group ignores exclusion", settings{OwnerGroups: "1000", ExcludeOwnerGroups: "1000"}, leaving(1000, service), outbound, OutboundRanges},
		{"an excluded group is left", settings{ExcludeOwnerGroups: "1000"}, leaving(1000, service), direct, ExcludeOwnerGroups},
		{"an interface prefix is excluded", settings{ExcludeInterfaces: "net+"}, on("net1", leaving(1000, service)), direct, ExcludeInterfaces},
		{"DNS goes to the proxy", settings{DNSCapture: "*"}, udp(leaving(1000, "198.51.100.7:53")), dns, DNSCapture},
		{"even for a server on localhost", settings{DNSCapture: "127.0.0.53"}, on("lo", leaving(1000, "127.0.0.53:53")), dns, DNSCapture},
		{"but not for another server", settings{DNSCapture: "127.0.0.53"}, udp(leaving(1000, "198.51.100.7:53")), direct, ""},
		{"nor with its port excluded", settings{DNSCapture: "*", ExcludeOutboundPorts: "50-60"}, udp(leaving(1000, "198.51.100.7:53")), direct, ExcludeOutboundPorts},
		{"inbound is captured", nil, arriving(80), inbound, InboundPorts},
		{"the tunnel port is not", nil, arriving(15008), direct, TunnelPort},
		{"nor an excluded port", settings{ExcludeInboundPorts: "80"}, arriving(80), direct, ExcludeInboundPorts},
		{"a listed port ignores exclusion", settings{InboundPorts: "80", ExcludeInboundPorts: "80"}, arriving(80), inbound, InboundPorts},
		{"an empty list captures nothing", settings{InboundPorts: ""}, arriving(80), direct, InboundPorts},
		{"a guest's traffic is outbound", settings{VirtualInterfaces: "virt0", ExcludeInterfaces: "virt0"}, on("virt0", arriving(80)), outbound, VirtualInterfaces},
		{"and follows the included ranges", settings{VirtualInterfaces: "virt0", OutboundRanges: "203.0.113.0/24"}, on("virt0", arriving(80)), direct, VirtualInterfaces},
		{"INVALID is dropped", settings{DropInvalid: "true"}, invalid, Verdict{Fate: Dropped}, DropInvalid},
		{"TPROXY takes inbound", settings{InterceptionMode: "TPROXY"}, arriving(80), transparent, InboundPorts},
		{"but not on an excluded interface", settings{InterceptionMode: "TPROXY", ExcludeInterfaces: "eth0"}, arriving(80), direct, ExcludeInterfaces},
		{"it takes a root proxy's call to its pod", settings{InterceptionMode: "TPROXY"}, rootProxy, transparent, InboundPorts},
		{"whatever its mark", settings{InterceptionMode: "TPROXY", TProxyMark: "1338"}, rootProxy, transparent, InboundPorts},
	} {
		t.Run(tc.name, func(t *testing.T) {
			got := Rules(meshWith(t, tc.settings), IPv4).Trace(tc.packet)
			if got.Verdict != tc.want || got.Cause.Setting != tc.cause || got.Cause.Why == "" {
				t.Errorf("got %v for %+v, want %v for %s, by way of:\n%v", got.Verdict, got.Cause, tc.want, tc.cause, got.Path)
			}
		})
	}
}

func TestEveryRuleHasItsCauseAndBuiltInChainsOnlyJump(t *testing.T) {
	c := meshWith(t, settings{InterceptionMode: "TPROXY", DNSCapture: "*", DropInvalid: "true", ExcludeInterfaces: "net1",
		VirtualInterfaces: "virt0", OutboundRanges: "198.51.100.0/24", OutboundPorts: "80", ExcludeOutboundPorts: "53", OwnerGroups: "7"})
	for _, table := range Rules(c, IPv4, IPv6) {
		for _, chain := range table.Chains {
			for _, r := range chain.Rules {
				if r.Cause.Setting == "" || r.Cause.Why == "" || chain.Name.BuiltIn() && r.Action.Kind != Jump {
					t.Errorf("%v %s: %+v", table.TableID, chain.Name, r)
				}
			}
		}
	}
}

func TestFamilies(t *testing.T) {
	for _, tc := range []struct {
		addrs      []string
		dual, ipv6 bool
	}{
		{nil, true, false},
		{[]string{"192.0.2.2", "fe80::1", "::1", "::6"}, true, false},
		{[]string{"192.0.2.2", "2001:db8::2"}, false, false},
		{[]string{"192.0.2.2", "2001:db8::2"}, true, true},
		{[]string{"127.0.0.1", "169.254.172.2", "fd00::2"}, false, true},
	} {
		var addrs []netip.Addr
		for _, a := range tc.addrs {
			addrs = append(addrs, netip.MustParseAddr(a))
		}
		got := Config{DualStack: tc.dual}.Families(addrs)
		if !slices.Contains(got, IPv4) || slices.Contains(got, IPv6) != tc.ipv6 {
			t.Errorf("%v, dual stack %v: got %v", tc.addrs, tc.dual, got)
		}
	}
}

func TestCompare(t *testing.T) {
	rules := func(s settings) Ruleset { return Rules(meshWith(t, s), IPv4) }
	for _, tc := range []struct {
		name       string
		live, want settings
		diffs      int
		missing    bool
	}{
		{"the same addresses in other prefixes", settings{ExcludeOutboundRanges: "192.0.2.0/25,192.0.2.128/25"}, settings{ExcludeOutboundRanges: "192.0.2.0/24"}, 0, false},
		{"one address fewer", settings{ExcludeOutboundRanges: "192.0.2.0/31,192.0.2.2"}, settings{ExcludeOutboundRanges: "192.0.2.0/30"}, 1, false},
		{"one port more", settings{ExcludeInboundPorts: "80-91"}, settings{ExcludeInboundPorts: "80-90"}, 1, false},
		{"a prefix for a name", settings{ExcludeInterfaces: "net+"}, settings{ExcludeInterfaces: "net"}, 1, false},
		{"another group", settings{ProxyGIDs: "7"}, nil, 1, false},
		{"a table too many", settings{DropInvalid: "true"}, nil, 1, false},
		{"a table too few", nil, settings{DropInvalid: "true"}, 1, true},
	} {
		diffs := Compare(rules(tc.live), rules(tc.want))
		if len(diffs) != tc.diffs || tc.diffs > 0 && (&Mismatch{diffs}).OnlyMissing() != tc.missing {
			t.Errorf("%s: got %v", tc.name, diffs)
		}
	}
}
