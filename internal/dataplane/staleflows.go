package dataplane

import (
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// conntrackIsEmpty is about the calling thread's namespace. It saves a listing, which walks the whole machine's
// table and takes longer than all the rest of a new pod's ADD.
func conntrackIsEmpty() bool {
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	return err == nil && string(count) == "0\n"
}

// A staleFlows makes the filter for one listing of the pod's conntrack entries.
type staleFlows func() netlink.CustomConntrackFilter

// forget deletes the conntrack entries of these kinds from the calling thread's namespace.
// It reports no error. On a kernel that cannot do this, the pod must still be able to join and leave.
func forget(kinds ...staleFlows) {
	if conntrackIsEmpty() {
		return
	}
	filters := func() (all []netlink.CustomConntrackFilter) {
		for _, kind := range kinds {
			all = append(all, kind())
		}
		return all
	}
	// The library lists the table again for each family that it deletes from, and most pods have nothing to delete.
	flows, _ := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_ALL)
	affected := map[netlink.InetFamily]bool{}
	for _, filter := range filters() {
		for _, flow := range flows {
			if filter.MatchConntrackFlow(flow) {
				affected[netlink.InetFamily(flow.FamilyType)] = true
			}
		}
	}
	for family := range affected {
		_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, filters()...)
	}
}

// endedConnectionsOf finds the entries of the pod's TCP connections that ended while it had no rules.
// With no rules the kernel stops tracking, so such an entry stays open for days. If it was not redirected, as the
// proxy's own connections are not, a later connection between the same ports would take it over and skip the proxy.
//
// It finds none unless it can list the pod's addresses and sockets.
func endedConnectionsOf(families []capture.Family) staleFlows {
	return func() netlink.CustomConntrackFilter {
		addrs, _ := listAddrs()
		addrs = slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !slices.Contains(families, capture.FamilyOf(a)) })
		// The sockets are listed after the entries, so that an entry's socket cannot be too new to be among them.
		return endedConnections{addrs, sync.OnceValues(func() (map[connection]tracking, error) { return openConnections(families) })}
	}
}

type endedConnections struct {
	// podAddrs are those in the captured families.
	podAddrs []netip.Addr
	open     func() (map[connection]tracking, error)
}

// MatchConntrackFlow passes over what the pod only forwards, as for a virtual machine, which has no socket here.
func (e endedConnections) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	ends := func(t netlink.IPTuple) connection {
		return connection{addrPort(t.SrcIP, t.SrcPort), addrPort(t.DstIP, t.DstPort)}
	}
	c := ends(flow.Forward)
	tcp, isTCP := flow.ProtoInfo.(*netlink.ProtoInfoTCP)
	// A new connection replaces an entry that has seen its end.
	seemsOpen := isTCP && tcp.State < nl.TCP_CONNTRACK_TIME_WAIT
	redirected := ends(flow.Reverse) != c.reversed()
	own := slices.Contains(e.podAddrs, c.client.Addr()) || slices.Contains(e.podAddrs, c.server.Addr())
	if !seemsOpen || redirected || !own {
		return false
	}
	open, err := e.open()
	_, asSeen := open[c]
	_, turned := open[c.reversed()]
	return err == nil && !asSeen && !turned
}

// staleDNSQueries finds the entries that would keep DNS over UDP going the way that it went
// before: a resolver that reuses its socket renews them for ever. captured lists the families in which
// queries now go to ztunnel. Entries that are right stay, so that no answer on its way is lost. But an entry
// shows neither its user nor its interface, so where some queries are excluded none is known to be right.
func staleDNSQueries(captured []capture.Family, someExcluded bool) staleFlows {
	return func() netlink.CustomConntrackFilter { return staleDNS{captured, someExcluded} }
}

type staleDNS struct {
	captured []capture.Family
	all      bool
}

// MatchConntrackFlow passes over ztunnel's own queries, which are in another zone.
func (s staleDNS) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	isQuery := flow.Forward.Protocol == unix.IPPROTO_UDP && flow.Forward.DstPort == 53 && flow.Zone == 0
	captured := slices.Contains(s.captured, capture.FamilyOf(addrPort(flow.Forward.SrcIP, 0).Addr()))
	return isQuery && (s.all || captured != (flow.Reverse.SrcPort == ambient.DNSPort))
}
