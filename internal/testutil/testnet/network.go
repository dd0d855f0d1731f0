package testnet

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Addresses are a Network's addresses in one IP family, all from the ranges reserved for documentation.
type Addresses struct {
	// Pod and Peer are the ends of eth0; Pod1 and Peer1, of net1; Host and Guest, of virt0.
	Pod, Peer, Pod1, Peer1, Host, Guest netip.Addr
	// The peer answers for every address in Services and Outside.
	Services, Outside netip.Prefix
	linkBits          int
}

// Service is an address in Services.
func (a Addresses) Service() netip.Addr { return a.Services.Addr().Next() }

// External is an address in Outside.
func (a Addresses) External() netip.Addr { return a.Outside.Addr().Next() }

// Of returns a family's addresses.
func Of(family capture.Family) Addresses {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	if family == capture.IPv4 {
		return Addresses{addr("192.0.2.2"), addr("192.0.2.1"), addr("192.0.2.66"), addr("192.0.2.65"), addr("192.0.2.129"), addr("192.0.2.130"),
			prefix("198.51.100.0/24"), prefix("203.0.113.0/24"), 26}
	}
	return Addresses{addr("2001:db8::2"), addr("2001:db8::1"), addr("2001:db8:1::2"), addr("2001:db8:1::1"), addr("2001:db8:2::1"), addr("2001:db8:2::2"),
		prefix("2001:db8:a::/120"), prefix("2001:db8:e::/120"), 64}
}

// Network is three namespaces joined by veth pairs. Pod is the one under test. Its eth0 and net1 lead to
// Peer, which stands for the rest of the cluster and the world. Its virt0 leads to Guest, which stands for
// a virtual machine that runs inside the pod.
type Network struct {
	Pod, Peer, Guest *Namespace
	Families         []capture.Family
}

// NewNetwork connects a pod's namespace to a new peer and guest. Closing the Network closes all three.
func NewNetwork(pod *Namespace, families ...capture.Family) (*Network, error) {
	peer, peerErr := NewNamespace()
	guest, guestErr := NewNamespace()
	if err := errors.Join(peerErr, guestErr); err != nil {
		return nil, err
	}
	n := &Network{pod, peer, guest, families}
	errs := []error{pod.addVeth("eth0", peer), pod.addVeth("net1", peer), pod.addVeth("virt0", guest)}
	for _, family := range families {
		a := Of(family)
		errs = append(errs,
			pod.addAddress("eth0", a.Pod, a.linkBits), peer.addAddress("eth0", a.Peer, a.linkBits),
			pod.addAddress("net1", a.Pod1, a.linkBits), peer.addAddress("net1", a.Peer1, a.linkBits),
			pod.addAddress("virt0", a.Host, a.linkBits), guest.addAddress("virt0", a.Guest, a.linkBits),
			pod.addDefaultRoute(a.Peer), guest.addDefaultRoute(a.Host), peer.AnswerFor(a.Services, a.Outside))
	}
	return n, errors.Join(errs...)
}

// Close lets the namespaces go.
func (n *Network) Close() {
	n.Pod.Close()
	n.Peer.Close()
	n.Guest.Close()
}

func (n *Namespace) addVeth(name string, far *Namespace) error {
	up := func() error { return netlink.LinkSetUp(linkNamed(name)) }
	return errors.Join(n.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = name
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = name, netlink.NsFd(far.handle.Fd())
		return netlink.LinkAdd(veth)
	}), n.Do(up), far.Do(up))
}

func linkNamed(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}

func ipNet(addr netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(bits, addr.BitLen())}
}

func (n *Namespace) addAddress(link string, addr netip.Addr, bits int) error {
	return n.Do(func() error {
		return netlink.AddrAdd(linkNamed(link), &netlink.Addr{IPNet: ipNet(addr, bits), Flags: unix.IFA_F_NODAD})
	})
}

func (n *Namespace) addDefaultRoute(via netip.Addr) error {
	return n.Do(func() error { return netlink.RouteAdd(&netlink.Route{Gw: via.AsSlice()}) })
}

// AnswerFor makes every address in the ranges local to the namespace.
func (n *Namespace) AnswerFor(ranges ...netip.Prefix) error {
	return n.Do(func() error {
		var errs []error
		for _, r := range ranges {
			errs = append(errs, netlink.RouteAdd(&netlink.Route{
				Dst: ipNet(r.Addr(), r.Bits()), LinkIndex: 1, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Table: unix.RT_TABLE_LOCAL,
			}))
		}
		return errors.Join(errs...)
	})
}
