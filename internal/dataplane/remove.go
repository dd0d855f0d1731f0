package dataplane

import (
	"context"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// Remove deletes the wanted policy's rules from every backend, with its addresses and routes. It needs
// none of the settings that they were made with, except to recognise a route that Istio made. In a
// namespace that has another policy's rules it changes nothing, and returns a *netfilter.OtherPolicyError.
func (n *Namespace) Remove(ctx context.Context, wanted Wanted) (changed bool, err error) {
	err = n.locked(ctx, func() error {
		want, tables, err := observe(wanted)
		if err != nil {
			return err
		}
		if changed, err = removeRules(ctx, want.Policy, backendsHolding(tables)); err != nil {
			return err
		}
		if want.Policy == netfilter.Ambient {
			forget(staleDNSQueries(nil, false))
		}
		pruned, err := removeRoutes(want)
		changed = changed || pruned
		return err
	})
	return changed, err
}

func removeRules(ctx context.Context, policy *netfilter.Policy, backends []netfilter.Backend) (changed bool, err error) {
	for _, backend := range backends {
		removed, err := driverFor(backend, policy).Reconcile(ctx, nil)
		changed = changed || removed
		if err != nil {
			return changed, explainMissingProgram(backend, err)
		}
	}
	return changed, nil
}
