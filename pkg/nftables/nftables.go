// Package nftables installs capture rules over netlink, with no program on the host, and reads them
// back. It acts on the calling thread's network namespace, and owns the ip and ip6 tables
// istio-proxy-raw, istio-proxy-mangle and istio-proxy-nat. Callers keep two writers out of one namespace.
//
// Its limit: the netlink library leaves out expressions that it does not know when reading, so Check
// misses an edit that only adds one of those to a rule.
package nftables

import (
	"context"
	"fmt"

	nft "github.com/google/nftables"
	"github.com/mdlayher/netlink"

	"github.com/mesh-capture/istio-cni/internal/netfilter/converge"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Backend is the kernel's nf_tables.
type Backend struct{}

// Create installs rules where there are none, all or nothing. It fails if any of their chains exists.
func (Backend) Create(_ context.Context, rules capture.Ruleset) error {
	var b batch
	for _, t := range rules {
		b.fill(t, netlink.Excl)
	}
	return b.commit()
}

// Apply adds the tables that are missing. If others differ it changes nothing and returns a *capture.Mismatch.
func (b Backend) Apply(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return b.store().Apply(ctx, rules, false)
}

// Reconcile replaces the tables that differ, with no uncaptured moment, and then deletes Istio's own
// inet tables of the same names.
func (b Backend) Reconcile(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	if changed, err = b.store().Apply(ctx, rules, true); err != nil {
		return changed, err
	}
	istios, err := detect.In(detect.IstioNftables)
	if err != nil || len(istios) == 0 {
		return changed, err
	}
	var deletion batch
	for _, t := range istios {
		deletion.deleteTable(&nft.Table{Family: nft.TableFamilyINet, Name: tableOf(t.TableID).Name})
	}
	return true, deletion.commit()
}

// Check returns a *capture.Mismatch unless the live rules are these.
func (b Backend) Check(ctx context.Context, rules capture.Ruleset) error {
	return b.store().Check(ctx, rules)
}

// Remove deletes every capture table.
func (b Backend) Remove(ctx context.Context) (changed bool, err error) {
	return b.Reconcile(ctx, nil)
}

func (b Backend) store() converge.Store {
	return converge.Store{Read: b.Read, Replace: replace}
}

// replace refills the chains in place. Swapping the table instead would let a packet pass the new
// hook before the commit and the old one after it.
func replace(_ context.Context, live, want capture.Table) error {
	var b batch
	table := tableOf(want.TableID)
	_, damaged := live.Chain(damageChain)
	switch {
	case len(live.Chains) == 0:
	case damaged || len(want.Chains) == 0:
		b.deleteTable(table)
	default:
		sets, err := new(nft.Conn).GetSets(table)
		if err != nil {
			return fmt.Errorf("list the %v sets: %w", want.TableID, err)
		}
		b.deleteRules(table)
		for _, set := range sets {
			if !set.Anonymous {
				b.deleteSet(table, set.Name)
			}
		}
		for _, c := range live.Chains {
			if _, kept := want.Chain(c.Name); !kept {
				b.deleteChain(table, string(c.Name))
			}
		}
	}
	if len(want.Chains) > 0 {
		b.fill(want, 0)
	}
	return b.commit()
}

func tableOf(id capture.TableID) *nft.Table {
	family := nft.TableFamilyIPv4
	if id.Family == capture.IPv6 {
		family = nft.TableFamilyIPv6
	}
	return &nft.Table{Family: family, Name: detect.NftablesPrefix + string(id.Name)}
}

// chainOf gives a built-in chain the hook that iptables' chain of that name has.
func chainOf(table *nft.Table, name capture.TableName, chain capture.ChainName) *nft.Chain {
	c := &nft.Chain{Table: table, Name: string(chain)}
	if !chain.BuiltIn() {
		return c
	}
	c.Type, c.Hooknum = nft.ChainTypeFilter, nft.ChainHookPrerouting
	if chain == capture.Output {
		c.Hooknum = nft.ChainHookOutput
	}
	switch name {
	case capture.Raw:
		c.Priority = nft.ChainPriorityRaw
	case capture.Mangle:
		c.Priority = nft.ChainPriorityMangle
		if chain == capture.Output {
			c.Type = nft.ChainTypeRoute // a changed mark must change the route
		}
	case capture.NAT:
		c.Type, c.Priority = nft.ChainTypeNAT, nft.ChainPriorityNATDest
	}
	return c
}
