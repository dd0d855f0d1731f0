// Package nftables installs capture rules over netlink, with no program on the host, and reads them
// back. It acts on the calling thread's network namespace, and owns the ip and ip6 tables
// istio-proxy-raw, istio-proxy-mangle and istio-proxy-nat. Callers keep two writers out of one namespace.
//
// Its limit: the netlink library leaves out expressions that it does not know when reading, so Check
// misses an edit that only adds one of those to a rule.
package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	nft "github.com/google/nftables"
	"github.com/mdlayher/netlink"

	"github.com/mesh-capture/istio-cni/internal/converge"
	"github.com/mesh-capture/istio-cni/internal/survey"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Backend is the kernel's nf_tables.
type Backend struct{}

// Create installs rules where there are none, all or nothing. It fails if any of their tables exists.
func (Backend) Create(_ context.Context, rules capture.Ruleset) error {
	return commit(func(b *batch) error {
		for _, t := range rules {
			if err := b.fill(b.conn.CreateTable(tableOf(t.TableID)), t); err != nil {
				return err
			}
		}
		return nil
	})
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
	istios, err := survey.In(survey.IstioNftables)
	if err != nil || len(istios) == 0 {
		return changed, err
	}
	return true, commit(func(b *batch) error {
		for _, t := range istios {
			b.conn.DelTable(&nft.Table{Family: nft.TableFamilyINet, Name: tableOf(t.TableID).Name})
		}
		return nil
	})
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
	table := tableOf(want.TableID)
	return commit(func(b *batch) error {
		_, damaged := live.Chain(damageChain)
		switch {
		case len(live.Chains) == 0:
		case damaged || len(want.Chains) == 0:
			b.conn.DelTable(table)
		default:
			sets, err := b.conn.GetSets(table)
			if err != nil {
				return err
			}
			b.conn.FlushTable(table)
			for _, set := range slices.DeleteFunc(sets, func(s *nft.Set) bool { return s.Anonymous }) {
				b.conn.DelSet(set)
			}
			for _, c := range live.Chains {
				if _, kept := want.Chain(c.Name); !kept {
					b.conn.DelChain(&nft.Chain{Table: table, Name: string(c.Name)})
				}
			}
		}
		if len(want.Chains) == 0 {
			return nil
		}
		return b.fill(b.conn.AddTable(table), want)
	})
}

func tableOf(id capture.TableID) *nft.Table {
	family := nft.TableFamilyIPv4
	if id.Family == capture.IPv6 {
		family = nft.TableFamilyIPv6
	}
	return &nft.Table{Family: family, Name: survey.NftablesPrefix + string(id.Name)}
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

// batch is one transaction.
type batch struct {
	conn *nft.Conn
	// bytes estimates what the request, or the kernel's echo of it, takes in a socket's buffer.
	bytes int
	sets  uint32
}

const (
	defaultSocketBuffer = 200 << 10
	bytesPerRule        = 4 << 10
	bytesPerElement     = 64
)

func commit(build func(*batch) error) error {
	b := &batch{}
	// The whole batch is sent, and answered, before anything is read.
	sizeBuffers := func(c *netlink.Conn) error {
		if b.bytes < defaultSocketBuffer {
			return nil
		}
		return errors.Join(c.SetWriteBuffer(b.bytes), c.SetReadBuffer(b.bytes))
	}
	var err error
	if b.conn, err = nft.New(nft.WithSockOptions(sizeBuffers)); err == nil {
		if err = build(b); err == nil {
			err = b.conn.Flush()
		}
	}
	if err != nil {
		return fmt.Errorf("write the nftables rules: %w", firstOf(err))
	}
	return nil
}

// firstOf drops the errors that follow from the first, of which there is one for each rule.
func firstOf(err error) error {
	var joined interface{ Unwrap() []error }
	for errors.As(err, &joined) {
		err = joined.Unwrap()[0]
	}
	return err
}
