// Package nftables installs a policy's rules over netlink, with no program on the host, and reads them
// back. It acts on the calling thread's network namespace. Callers must keep two writers out of one namespace.
//
// Its limit: the netlink library leaves out expressions that it does not know when reading, so Check
// misses an edit that only adds one of those to a rule.
package nftables

import (
	"context"
	"fmt"
	"slices"

	nft "github.com/google/nftables"
	"github.com/mdlayher/netlink"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/converge"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Driver handles one policy's rules in the kernel's nf_tables.
//
// The policy owns whole tables there, so no other software's rules need care. Callers always see one
// capture.Table for each family. Where the policy keeps both families in one inet table, the Driver
// starts each rule with a test of its family when writing, and sorts the rules by that test when reading.
type Driver struct{ Policy *netfilter.Policy }

// Create installs rules where there are none, all or nothing. It fails if any of their chains exists.
func (d Driver) Create(_ context.Context, rules capture.Ruleset) error {
	var b batch
	var chains []*nft.Chain
	for _, l := range layOut(d.Policy, rules) {
		b.fill(l, netlink.Excl)
		for _, c := range l.chains {
			chains = append(chains, c.Chain)
		}
	}
	if err := b.commit(); err != nil {
		return err
	}
	// The chains are new, and came in one transaction with their rules. So to see them is to see the rules.
	return detect.ConfirmChains(chains)
}

// commit also confirms that the rules are hooked in. The kernel accepts rules into a dormant table, for one.
func (d Driver) commit(b *batch, written capture.Ruleset) error {
	if err := b.commit(); err != nil {
		return err
	}
	return detect.Confirm(netfilter.Nftables, d.Policy, written)
}

// Apply adds the tables that are missing. If others differ it changes nothing and returns a *capture.Mismatch.
func (d Driver) Apply(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return d.store().Apply(ctx, rules, false)
}

// Reconcile replaces the tables that differ, with no uncaptured moment, and then deletes the tables in
// which Istio kept the same policy. With no rules, it removes the policy's.
func (d Driver) Reconcile(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	if changed, err = d.store().Apply(ctx, rules, true); err != nil {
		return changed, err
	}
	found, err := detect.Scan()
	byIstio := found.On(netfilter.IstioNftables).Of(d.Policy)
	if err != nil || len(byIstio) == 0 {
		return changed, err
	}
	var deletion batch
	for _, t := range byIstio {
		deletion.deleteTable(&nft.Table{Family: nft.TableFamilyINet, Name: tableOf(d.Policy, t.TableID).Name})
	}
	return true, deletion.commit()
}

// Check returns a *capture.Mismatch unless the live rules are these.
func (d Driver) Check(ctx context.Context, rules capture.Ruleset) error {
	return d.store().Check(ctx, rules)
}

func (d Driver) store() converge.Store {
	return converge.Store{Read: d.Read, Replace: d.replace, Inet: d.Policy.Inet}
}

// replace refills the chains in place. Swapping the table instead would let a packet pass the new
// hook before the commit and the old one after it.
func (d Driver) replace(_ context.Context, id capture.TableID, live, want capture.Ruleset) error {
	var b batch
	table := tableOf(d.Policy, id)
	switch {
	case len(live) == 0:
	case isDamaged(live[0]) || len(want) == 0:
		b.deleteTable(table)
	default:
		sets, err := new(nft.Conn).GetSets(table)
		if err != nil {
			return fmt.Errorf("list the %v sets: %w", id, err)
		}
		b.deleteRules(table)
		for _, set := range sets {
			if !set.Anonymous {
				b.deleteSet(table, set.Name)
			}
		}
		for _, name := range chainNames(live) {
			if !slices.Contains(chainNames(want), name) {
				b.deleteChain(table, d.Policy.NftablesChain(name))
			}
		}
	}
	for _, l := range layOut(d.Policy, want) {
		b.fill(l, 0)
	}
	return d.commit(&b, want)
}
