// Package iptables installs a policy's rules with iptables-restore, in its nft or legacy flavour, and
// reads them back. It acts on the calling thread's network namespace, and touches only the policy's
// own chains and the jumps to them.
//
// It does not take the node-wide xtables lock, so callers must keep two writers out of one namespace.
// Its limit: the kernel refuses owner matches from outside a pod's user namespace; use nftables there.
package iptables

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/converge"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Driver handles one policy's rules with one flavour's programs, which it finds on PATH.
//
// iptables' tables are shared with other software, such as a VPN client in the pod. So a Driver never
// flushes a table: it passes --noflush, keeps its rules in the policy's chains, and puts only jumps in
// the built-in ones. Each table changes in one commit, but a run that fails may have changed earlier tables.
//
// A program's exit status is not taken as proof. After each write the Driver looks in the kernel, and
// returns detect.ErrNotSeen if the result is not there.
type Driver struct {
	// Backend is netfilter.IptablesNFT or netfilter.IptablesLegacy.
	Backend netfilter.Backend
	Policy  *netfilter.Policy
	// FamiliesAtOnce has Create run the two families' programs side by side. Without it the IPv4 rules go in only
	// once the IPv6 rules are confirmed, so that nothing that runs in the pod meets rules that must be removed again.
	FamiliesAtOnce bool
}

// Create installs rules where there are none, with one process for each family. It fails if any of
// their chains exists.
func (d Driver) Create(ctx context.Context, rules capture.Ruleset) error {
	var scripts []script
	for _, family := range []capture.Family{capture.IPv6, capture.IPv4} {
		if tables := inFamily(rules, family); len(tables) > 0 {
			scripts = append(scripts, script{family, createScript(d.Policy, tables)})
		}
	}
	if d.FamiliesAtOnce {
		return d.createAtOnce(ctx, rules, scripts...)
	}
	for _, s := range scripts {
		if err := d.createAtOnce(ctx, inFamily(rules, s.family), s); err != nil {
			return err
		}
	}
	return nil
}

func (d Driver) createAtOnce(ctx context.Context, rules capture.Ruleset, scripts ...script) error {
	if err := d.restore(ctx, scripts...); err != nil {
		return err
	}
	return detect.Confirm(d.Backend, d.Policy, rules)
}

func inFamily(rules capture.Ruleset, family capture.Family) capture.Ruleset {
	return slices.DeleteFunc(slices.Clone(rules), func(t capture.Table) bool { return t.Family != family })
}

// Apply adds the tables that are missing. If others differ it changes nothing and returns a *capture.Mismatch.
func (d Driver) Apply(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return d.store().Apply(ctx, rules, false)
}

// Reconcile replaces the tables that differ, with no uncaptured moment. With no rules, it removes the policy's.
func (d Driver) Reconcile(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return d.store().Apply(ctx, rules, true)
}

// Check returns a *capture.Mismatch unless the live rules are these.
func (d Driver) Check(ctx context.Context, rules capture.Ruleset) error {
	return d.store().Check(ctx, rules)
}

func (d Driver) store() converge.Store {
	return converge.Store{Read: d.readExclusively, Replace: d.replace}
}

// readExclusively is Read for a caller that may go on to write, which it must not do to a chain that
// another policy is using.
func (d Driver) readExclusively(ctx context.Context) (capture.Ruleset, error) {
	found, err := detect.Scan()
	if err != nil {
		return nil, err
	}
	if err := found.On(d.Backend).Conflict(d.Policy); err != nil {
		return nil, err
	}
	return d.readTables(ctx, found)
}

func (d Driver) replace(ctx context.Context, id capture.TableID, live, want capture.Ruleset) error {
	before, err := detect.TakeSnapshot(d.Backend, d.Policy)
	if err != nil {
		return err
	}
	text := replaceScript(d.Policy, live.Table(id), want.Table(id))
	if err := d.restore(ctx, script{id.Family, text}); err != nil {
		if deletesChains := bytes.Contains(text, []byte("\n-X ")); deletesChains {
			return remedy.Wrap(err, "if a chain of other software's jumps to an ISTIO_ chain, delete that rule first")
		}
		return err
	}
	after, err := detect.TakeSnapshot(d.Backend, d.Policy)
	if err != nil {
		return err
	}
	return after.ConfirmReplaced(before, want.Table(id))
}

// script is the input for one family's iptables-restore.
type script struct {
	family capture.Family
	text   []byte
}

// restore runs the scripts side by side, and returns the first one's error once all have ended. It starts
// none unless it has found a program for each.
func (d Driver) restore(ctx context.Context, scripts ...script) (err error) {
	paths := make([]string, len(scripts))
	for i, s := range scripts {
		if paths[i], err = d.Program(s.family, "-restore"); err != nil {
			return err
		}
	}
	return d.withHostFilesHidden(true, func() (err error) {
		var running []*process
		for i, s := range scripts {
			var p *process
			if p, err = start(ctx, []string{paths[i], "--noflush"}, environment(), s.text); err != nil {
				break
			}
			running = append(running, p)
		}
		for _, p := range running {
			err = cmp.Or(err, p.wait(ctx))
		}
		return err
	})
}

// environment is this process's, with a lock file that no other process shares.
func environment() []string {
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, lockVariable+"=") })
	return append(env, lockVariable+"="+privateLock)
}
