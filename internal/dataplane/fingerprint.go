package dataplane

import (
	"net/netip"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Fingerprint sums up all that Apply looks at in an ambient pod. While it stays equal, Apply with the same
// Config would find what it found before. It may also move for a change that turns out not to matter, such as
// another program's rule in a built-in chain, but not because packets are counted.
type Fingerprint struct {
	rules        uint64
	ipv4, ipv6   familyFingerprint
	loopbackIPv6 bool
}

type familyFingerprint struct{ anyAddr, globalAddr, policyRule, route bool }

// Fingerprint starts no process and takes no lock. Take it before the Apply that it is to vouch for, so that a
// change between the two is noticed the next time.
func (n *Namespace) Fingerprint() (f Fingerprint, err error) {
	err = n.doPrivileged(func() error {
		addrs, err := listAddrs()
		if err != nil {
			return err
		}
		if f.ipv4, err = fingerprintOf(capture.IPv4, addrs); err != nil {
			return err
		}
		if f.ipv6, err = fingerprintOf(capture.IPv6, addrs); err != nil {
			return err
		}
		f.loopbackIPv6 = loopbackHasIPv6(addrs)
		f.rules, err = n.ambientRules.Sum(netfilter.Ambient)
		return err
	})
	return f, err
}

func fingerprintOf(family capture.Family, addrs []netip.Addr) (familyFingerprint, error) {
	addrs = slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return capture.FamilyOf(a) != family })
	live, err := listRouting(family)
	route := Ambient{}.state().Route
	return familyFingerprint{
		anyAddr:    len(addrs) > 0,
		globalAddr: slices.ContainsFunc(addrs, netip.Addr.IsGlobalUnicast),
		policyRule: slices.ContainsFunc(live.rules, route.isRule),
		route:      slices.ContainsFunc(live.routes, route.isRoute),
	}, err
}
