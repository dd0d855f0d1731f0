package dataplane

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Flows is a set of the four ways in which a pod's traffic can go to its sidecar. It says that some of
// that traffic is captured, and not which ports or addresses.
type Flows uint8

// The flows.
const (
	OutboundIPv4 Flows = 1 << iota
	InboundIPv4
	OutboundIPv6
	InboundIPv6

	IPv4Flows = OutboundIPv4 | InboundIPv4
	IPv6Flows = OutboundIPv6 | InboundIPv6

	outboundFlows = OutboundIPv4 | OutboundIPv6
	inboundFlows  = InboundIPv4 | InboundIPv6
)

// flowNames are in the order of the bits. Running pods carry them in their notes, so they never change.
var flowNames = []string{"outbound IPv4", "inbound IPv4", "outbound IPv6", "inbound IPv6"}

// String is like "outbound IPv4, inbound IPv4", or "nothing".
func (f Flows) String() string {
	var names []string
	for bit, name := range flowNames {
		if f&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return "nothing"
	}
	return strings.Join(names, ", ")
}

func familyFlows(family capture.Family) Flows {
	if family == capture.IPv6 {
		return IPv6Flows
	}
	return IPv4Flows
}

// flowPaths are the chains in which each direction's traffic starts, and in which it is handed to the
// proxy. Istio's iptables rules have the same ones.
var flowPaths = []struct {
	flows Flows
	start Hook
	end   capture.ChainName
}{
	{outboundFlows, Hook{capture.NAT, capture.Output}, "ISTIO_REDIRECT"},
	{inboundFlows, Hook{capture.NAT, capture.Prerouting}, "ISTIO_IN_REDIRECT"},
	{inboundFlows, Hook{capture.Mangle, capture.Prerouting}, "ISTIO_TPROXY"},
}

// FlowsOf returns the flows that a sidecar's settings capture in a pod with these addresses.
func FlowsOf(config capture.Config, addrs []netip.Addr) (flows Flows) {
	for _, family := range config.Families(addrs) {
		inFamily := func(r netip.Prefix) bool { return r.Addr().Is6() == (family == capture.IPv6) }
		if config.OutboundRanges.All || len(config.OutboundPorts) > 0 || slices.ContainsFunc(config.OutboundRanges.Items, inFamily) {
			flows |= outboundFlows & familyFlows(family)
		}
		if !config.InboundPorts.None() {
			flows |= inboundFlows & familyFlows(family)
		}
	}
	return flows
}

// PossibleFlows returns the flows that a pod with these addresses can have with others. An IPv6-only
// pod has IPv4 rules too, but loses nothing if they go.
func PossibleFlows(addrs []netip.Addr) (flows Flows) {
	for _, addr := range addrs {
		switch {
		case addr.Is4() && !addr.IsLoopback():
			flows |= IPv4Flows
		case addr.IsGlobalUnicast() && addr != capture.IPv6.Passthrough():
			flows |= IPv6Flows
		}
	}
	return flows
}

// LiveFlows returns the flows that the namespace's rules lead to a sidecar, on any backend and whoever
// wrote them. It starts no process and takes no lock.
func (n *Namespace) LiveFlows() (flows Flows, err error) {
	err = n.doPrivileged(func() error {
		tables, err := detect.Scan()
		if err != nil {
			return err
		}
		flows, err = flowsIn(tables.Of(netfilter.Sidecar))
		return err
	})
	return flows, err
}

// flowsIn follows the jumps in a sidecar's tables, which must be the calling thread's.
func flowsIn(tables detect.Tables) (flows Flows, err error) {
	for _, t := range tables {
		// Istio's own tables cannot be followed, so they get the benefit of the doubt.
		if t.Backend == netfilter.IstioNftables && t.Name == capture.NAT && slices.Contains(t.Hooked, capture.Output) {
			flows = IPv4Flows | IPv6Flows
		}
		for _, path := range flowPaths {
			if t.Name != path.start.Table {
				continue
			}
			reached, err := t.Reaches(path.start.Chain, path.end)
			if err != nil {
				return 0, err
			}
			if reached {
				flows |= path.flows & familyFlows(t.Family)
			}
		}
	}
	return flows, nil
}

// notePrefix starts the note. Running pods carry it, so it never changes.
const notePrefix = "istio-cni captured: "

// Note records in the namespace which flows it was given. The note is the alias of lo, a line of text
// that the kernel keeps for people and never acts on. It outlasts any flush of the rules, and unlike a
// file it goes with the namespace, so nothing has to remove it. Someone else's alias is left alone.
func (n *Namespace) Note(flows Flows) error {
	return n.doPrivileged(func() error { return note(flows) })
}

// note is Note for the calling thread's namespace.
func note(flows Flows) error {
	alias, err := loopbackAlias()
	text := notePrefix + flows.String()
	if err != nil || alias == text || alias != "" && !strings.HasPrefix(alias, notePrefix) {
		return err
	}
	if err := netlink.LinkSetAlias(loopback(), text); err != nil {
		return fmt.Errorf("set the alias of lo: %w", err)
	}
	return nil
}

// Noted returns what Note recorded, if it did. Words that a later release may add are ignored.
func (n *Namespace) Noted() (flows Flows, noted bool, err error) {
	err = n.doPrivileged(func() error {
		alias, err := loopbackAlias()
		var list string
		if list, noted = strings.CutPrefix(alias, notePrefix); !noted {
			return err
		}
		for name := range strings.SplitSeq(list, ", ") {
			if bit := slices.Index(flowNames, name); bit >= 0 {
				flows |= 1 << bit
			}
		}
		return nil
	})
	return flows, noted, err
}

func loopbackAlias() (string, error) {
	lo, err := netlink.LinkByIndex(loopbackIndex)
	if err != nil {
		return "", fmt.Errorf("read the alias of lo: %w", err)
	}
	return lo.Attrs().Alias, nil
}
