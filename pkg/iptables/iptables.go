// Package iptables installs capture rules with iptables-restore, in its nft or legacy flavour, and
// reads them back. It acts on the calling thread's network namespace and touches only capture's own
// chains and the jumps to them.
//
// It does not take the node-wide xtables lock, so callers keep two writers out of one namespace. Its
// limit: the kernel refuses owner matches from outside a pod's user namespace; use nftables there.
package iptables

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	goiptables "github.com/coreos/go-iptables/iptables"

	"github.com/mesh-capture/istio-cni/internal/netfilter/converge"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Flavor is the kernel interface that the iptables programs use.
type Flavor string

// The flavours.
const (
	NFT    Flavor = "nft"
	Legacy Flavor = "legacy"
)

// Backend runs one flavour's programs, found on PATH.
type Backend struct{ Flavor Flavor }

// Create installs rules where there are none, with one process for each family. It fails if any of
// their chains exists.
func (b Backend) Create(ctx context.Context, rules capture.Ruleset) error {
	for _, family := range []capture.Family{capture.IPv6, capture.IPv4} {
		tables := slices.DeleteFunc(slices.Clone(rules), func(t capture.Table) bool { return t.Family != family })
		if len(tables) > 0 {
			if err := b.restore(ctx, family, createScript(tables)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Apply adds the tables that are missing. If others differ it changes nothing and returns a *capture.Mismatch.
func (b Backend) Apply(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return b.store().Apply(ctx, rules, false)
}

// Reconcile replaces the tables that differ, with no uncaptured moment.
func (b Backend) Reconcile(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return b.store().Apply(ctx, rules, true)
}

// Check returns a *capture.Mismatch unless the live rules are these.
func (b Backend) Check(ctx context.Context, rules capture.Ruleset) error {
	return b.store().Check(ctx, rules)
}

// Remove deletes every capture rule and chain.
func (b Backend) Remove(ctx context.Context) (changed bool, err error) {
	return b.Reconcile(ctx, nil)
}

func (b Backend) store() converge.Store {
	return converge.Store{Read: b.Read, Replace: func(ctx context.Context, live, want capture.Table) error {
		script := replaceScript(live, want)
		err := b.restore(ctx, want.Family, script)
		if err != nil && bytes.Contains(script, []byte("\n-X ")) {
			return fmt.Errorf("%w; if a chain of other software's jumps to an ISTIO_ chain, delete that rule first", err)
		}
		return err
	}}
}

// Read returns the tables that have capture chains, with their counters and their built-in chains.
func (b Backend) Read(ctx context.Context) (capture.Ruleset, error) {
	found, err := detect.In(detect.Place("iptables-" + b.Flavor))
	if err != nil || len(found) == 0 {
		return nil, err
	}
	var rules capture.Ruleset
	err = b.shielded(false, func() error {
		clients := map[capture.Family]*goiptables.IPTables{}
		for _, t := range found {
			if clients[t.Family] == nil {
				if clients[t.Family], err = b.client(t.Family); err != nil {
					return err
				}
			}
			table, err := readTable(ctx, clients[t.Family], t)
			if err != nil {
				return fmt.Errorf("list the %v rules: %w", t.TableID, err)
			}
			rules = append(rules, table)
		}
		return nil
	})
	return rules, err
}

func (b Backend) client(family capture.Family) (*goiptables.IPTables, error) {
	path, err := b.program(family, "")
	if err != nil {
		return nil, err
	}
	// go-iptables gives its children this process's environment and takes no other.
	if b.Flavor == Legacy && os.Getenv(lockVariable) != privateLock {
		if err := os.Setenv(lockVariable, privateLock); err != nil {
			return nil, err
		}
	}
	return goiptables.New(goiptables.Path(path), goiptables.Timeout(lockWaitSeconds))
}

func readTable(ctx context.Context, client *goiptables.IPTables, found detect.Table) (capture.Table, error) {
	id, names := found.TableID, found.Chains
	table := capture.Table{TableID: id}
	// The nft flavour cannot list a table in which other software has native chains, but the survey can.
	if names == nil {
		all, err := client.ListChains(string(id.Name))
		if err != nil {
			return table, err
		}
		for _, name := range all {
			names = append(names, capture.ChainName(name))
		}
	}
	for _, name := range names {
		chain := capture.Chain{Name: name}
		if !name.Ours() && !name.BuiltIn() {
			continue
		}
		if err := ctx.Err(); err != nil {
			return table, err
		}
		lines, err := client.ListWithCounters(string(id.Name), string(name))
		if err != nil {
			return table, err
		}
		for _, line := range lines {
			if strings.HasPrefix(line, "-A ") {
				chain.Rules = append(chain.Rules, parseRule(id.Family, chain.Name, line))
			}
		}
		table.Chains = append(table.Chains, chain)
	}
	classifyShared(table)
	return table, nil
}

func (b Backend) restore(ctx context.Context, family capture.Family, script []byte) error {
	path, err := b.program(family, "-restore")
	if err != nil {
		return err
	}
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, lockVariable+"=") })
	return b.shielded(true, func() error {
		return run(ctx, []string{path, "--noflush"}, append(env, lockVariable+"="+privateLock), script)
	})
}
