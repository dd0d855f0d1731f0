package dataplane

import (
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// HookedFamilies lists the families whose outbound traffic enters a policy's rules, on any backend. It is
// Captured for a caller that does not know the pod's settings, since every pod has that hook whatever
// they are. Istio's own nftables tables count for both families. It starts no process and takes no lock.
func (n *Namespace) HookedFamilies(policy *netfilter.Policy) (families []capture.Family, err error) {
	err = n.doPrivileged(func() error {
		tables, err := detect.Scan()
		for _, family := range []capture.Family{capture.IPv4, capture.IPv6} {
			if slices.ContainsFunc(tables.Of(policy), func(t detect.Table) bool {
				serves := t.Family == family || t.Backend == netfilter.IstioNftables
				return serves && t.Name == capture.NAT && slices.Contains(t.Hooked, capture.Output)
			}) {
				families = append(families, family)
			}
		}
		return err
	})
	return families, err
}
