package dataplane

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	nlconn "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// connection is a TCP connection, from the end that conntrack is to take for its client.
type connection struct{ client, server netip.AddrPort }

// tracking is the conntrack state that stands for a socket's state, and the kernel's default timeout in it.
type tracking struct {
	state   uint8
	timeout time.Duration
}

// trackings has the states in which a socket still has packets to exchange.
var trackings = map[uint8]tracking{
	netlink.TCP_SYN_SENT:    {nl.TCP_CONNTRACK_SYN_SENT, 2 * time.Minute},
	netlink.TCP_SYN_RECV:    {nl.TCP_CONNTRACK_SYN_RECV, time.Minute},
	netlink.TCP_ESTABLISHED: {nl.TCP_CONNTRACK_ESTABLISHED, 5 * 24 * time.Hour},
	netlink.TCP_FIN_WAIT1:   {nl.TCP_CONNTRACK_FIN_WAIT, 2 * time.Minute},
	netlink.TCP_FIN_WAIT2:   {nl.TCP_CONNTRACK_FIN_WAIT, 2 * time.Minute},
	netlink.TCP_CLOSE_WAIT:  {nl.TCP_CONNTRACK_FIN_WAIT, 2 * time.Minute},
	netlink.TCP_CLOSING:     {nl.TCP_CONNTRACK_LAST_ACK, 30 * time.Second},
	netlink.TCP_LAST_ACK:    {nl.TCP_CONNTRACK_LAST_ACK, 30 * time.Second},
}

// spareConnections gives each open TCP connection of the calling thread's namespace a conntrack entry, if it
// has none. The nat table sees only a packet that has no entry. It would take the next packet of an older
// connection for the start of a new one and redirect it, and ztunnel would answer with a reset.
func spareConnections(families []capture.Family) error {
	open, err := openConnections(families)
	if err != nil || len(open) == 0 {
		return err
	}
	conn, err := nlconn.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return fmt.Errorf("reach conntrack: %w", err)
	}
	defer conn.Close()
	var added []connection
	var failed int
	var firstErr error
	for c, t := range open {
		switch err := askConntrack(conn, nl.IPCTNL_MSG_CT_NEW, nlconn.Create|nlconn.Excl, c, t.describe); {
		case err == nil:
			added = append(added, c)
		case !errors.Is(err, unix.EEXIST):
			if failed++; firstErr == nil {
				firstErr = err
			}
		}
	}
	if firstErr != nil {
		firstErr = fmt.Errorf("add the conntrack entries of %d of the pod's %d connections, which needs the module nf_conntrack_netlink: %w", failed, len(open), firstErr)
	}
	// A connection that ended before its entry went in would leave the entry behind, and a later one
	// between the same ports would then skip the rules.
	still, err := openConnections(families)
	for _, c := range added {
		_, remains := still[c]
		if _, turned := still[c.reversed()]; err == nil && !remains && !turned {
			_ = askConntrack(conn, nl.IPCTNL_MSG_CT_DELETE, 0, c, func(*nlconn.AttributeEncoder, connection) {}) // it may be gone already
		}
	}
	return errors.Join(firstErr, err)
}

func (c connection) reversed() connection { return connection{c.server, c.client} }

func openConnections(families []capture.Family) (map[connection]tracking, error) {
	var sockets []*netlink.Socket
	// An IPv6 socket can carry IPv4, so both kinds are listed whatever the families.
	for _, af := range []uint8{unix.AF_INET, unix.AF_INET6} {
		some, err := RetryDump(func() ([]*netlink.Socket, error) { return netlink.SocketDiagTCP(af) })
		if err != nil {
			return nil, fmt.Errorf("list the pod's connections, which needs the module tcp_diag: %w", err)
		}
		sockets = append(sockets, some...)
	}
	listening := map[uint16]bool{}
	for _, s := range sockets {
		if s.State == netlink.TCP_LISTEN {
			listening[s.ID.SourcePort] = true
		}
	}
	open := map[connection]tracking{}
	for _, s := range sockets {
		c := connection{addrPort(s.ID.Source, s.ID.SourcePort), addrPort(s.ID.Destination, s.ID.DestinationPort)}
		// Conntrack lets only the client start afresh between the ports of a connection that was reset.
		if listening[s.ID.SourcePort] {
			c = c.reversed()
		}
		if t, lives := trackings[s.State]; lives && slices.Contains(families, capture.FamilyOf(c.client.Addr())) {
			open[c] = t
		}
	}
	return open, nil
}

func addrPort(ip net.IP, port uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr.Unmap(), port)
}

// askConntrack sends one request about a connection. The library's ConntrackCreate cannot set an entry's
// status or its TCP flags.
func askConntrack(conn *nlconn.Conn, kind nlconn.HeaderType, flags nlconn.HeaderFlags, c connection, more func(*nlconn.AttributeEncoder, connection)) error {
	ae := nlconn.NewAttributeEncoder()
	ae.ByteOrder = binary.BigEndian
	ae.Nested(nl.CTA_TUPLE_ORIG, c.encode)
	more(ae, c)
	attributes, err := ae.Encode()
	if err != nil {
		return err
	}
	_, err = conn.Execute(nlconn.Message{
		Header: nlconn.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | kind, Flags: nlconn.Request | nlconn.Acknowledge | flags},
		Data:   append([]byte{byte(addressFamilies[capture.FamilyOf(c.client.Addr())]), unix.NFNETLINK_V0, 0, 0}, attributes...),
	})
	return err
}

func (c connection) encode(ae *nlconn.AttributeEncoder) error {
	source, dest := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if c.client.Addr().Is6() {
		source, dest = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	ae.Nested(nl.CTA_TUPLE_IP, func(ae *nlconn.AttributeEncoder) error {
		ae.Bytes(source, c.client.Addr().AsSlice())
		ae.Bytes(dest, c.server.Addr().AsSlice())
		return nil
	})
	ae.Nested(nl.CTA_TUPLE_PROTO, func(ae *nlconn.AttributeEncoder) error {
		ae.Uint8(nl.CTA_PROTO_NUM, unix.IPPROTO_TCP)
		ae.Uint16(nl.CTA_PROTO_SRC_PORT, c.client.Port())
		ae.Uint16(nl.CTA_PROTO_DST_PORT, c.server.Port())
		return nil
	})
	return nil
}

// describe completes a new entry, as the kernel would make it for a connection that it picked up midway.
func (t tracking) describe(ae *nlconn.AttributeEncoder, c connection) {
	// From linux/netfilter/nf_conntrack_common.h and nf_conntrack_tcp.h.
	const seenReply, assured, confirmed, beLiberal = 1 << 1, 1 << 2, 1 << 3, 1 << 3
	status := uint32(confirmed)
	if t.state != nl.TCP_CONNTRACK_SYN_SENT {
		status |= seenReply | assured // or the next packet would cut the timeout to minutes
	}
	ae.Nested(nl.CTA_TUPLE_REPLY, c.reversed().encode)
	ae.Uint32(nl.CTA_STATUS, status)
	ae.Uint32(nl.CTA_TIMEOUT, uint32(t.timeout.Seconds()))
	ae.Nested(nl.CTA_PROTOINFO, func(ae *nlconn.AttributeEncoder) error {
		ae.Nested(nl.CTA_PROTOINFO_TCP, func(ae *nlconn.AttributeEncoder) error {
			ae.Uint8(nl.CTA_PROTOINFO_TCP_STATE, t.state)
			// Conntrack missed the handshake, so it does not know the window's scale and must not judge by it.
			ae.Bytes(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, []byte{beLiberal, beLiberal})
			ae.Bytes(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, []byte{beLiberal, beLiberal})
			return nil
		})
		return nil
	})
}
