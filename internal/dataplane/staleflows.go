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

// forgetEndedConnections deletes the conntrack entries of the pod's TCP connections that ended while it had no rules.
// With no rules the kernel stops tracking, so such an entry stays open for days. If it was not redirected, as the
// proxy's own connections are not, a later connection between the same ports would take it over and skip the proxy.
//
// Like forgetStaleDNS it reports no error, and it deletes nothing unless it can list the pod's sockets.
func forgetEndedConnections(families []capture.Family) {
	if conntrackIsEmpty() {
		return
	}
	addrs, err := listAddrs()
	if err != nil {
		return
	}
	// The sockets are listed after the entries, so that an entry's socket cannot be too new to be among them.
	for _, family := range families {
		open := sync.OnceValues(func() (map[connection]tracking, error) { return openConnections(families) })
		_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(addressFamilies[family]), endedConnections{addrs, open})
	}
}

type endedConnections struct {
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

// forgetStaleDNS deletes the conntrack entries that would keep DNS over UDP going the way that it went
// before: a resolver that reuses its socket renews them for ever. captured lists the families in which
// queries now go to ztunnel. Entries that are right stay, so that no answer on its way is lost. But an entry
// shows neither its user nor its interface, so where some queries are excluded none is known to be right.
//
// It reports no error. On a kernel that cannot do this, the pod must still be able to join and leave.
func forgetStaleDNS(captured []capture.Family, someExcluded bool) {
	if conntrackIsEmpty() {
		return
	}
	for family, af := range addressFamilies {
		_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(af), staleDNS{slices.Contains(captured, family), someExcluded})
	}
}

type staleDNS struct{ captured, all bool }

// MatchConntrackFlow passes over ztunnel's own queries, which are in another zone.
func (s staleDNS) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	isQuery := flow.Forward.Protocol == unix.IPPROTO_UDP && flow.Forward.DstPort == 53 && flow.Zone == 0
	return isQuery && (s.all || s.captured != (flow.Reverse.SrcPort == ambient.DNSPort))
}
