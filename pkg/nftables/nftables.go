// Package nftables installs a sidecar's capture rules over netlink, with no program on the host, and
// reads them back. It acts on the calling thread's network namespace, and owns the ip and ip6 tables
// istio-proxy-raw, istio-proxy-mangle and istio-proxy-nat. Callers must keep two writers out of one namespace.
//
// Its limit: the netlink library leaves out expressions that it does not know when reading, so Check
// misses an edit that only adds one of those to a rule.
package nftables

import (
	"context"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/nftables"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Backend is the kernel's nf_tables.
type Backend struct{}

var driver = nftables.Driver{Policy: netfilter.Sidecar}

// Create installs rules where there are none, all or nothing. It fails if any of their chains exists.
func (Backend) Create(ctx context.Context, rules capture.Ruleset) error {
	return driver.Create(ctx, rules)
}

// Apply adds the tables that are missing. If others differ it changes nothing and returns a *capture.Mismatch.
func (Backend) Apply(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return driver.Apply(ctx, rules)
}

// Reconcile replaces the tables that differ, with no uncaptured moment, and then deletes Istio's own
// inet tables of the same names.
func (Backend) Reconcile(ctx context.Context, rules capture.Ruleset) (changed bool, err error) {
	return driver.Reconcile(ctx, rules)
}

// Check returns a *capture.Mismatch unless the live rules are these.
func (Backend) Check(ctx context.Context, rules capture.Ruleset) error {
	return driver.Check(ctx, rules)
}

// Remove deletes every capture table.
func (Backend) Remove(ctx context.Context) (changed bool, err error) {
	return driver.Reconcile(ctx, nil)
}

// Read returns our tables, with their counters.
func (Backend) Read(ctx context.Context) (capture.Ruleset, error) { return driver.Read(ctx) }

// Text returns the rules as input for `nft -f`. It is for people: the Backend does not use it.
func Text(rules capture.Ruleset) []byte { return nftables.Text(netfilter.Sidecar, rules) }

// Format returns one rule in nft's syntax.
func Format(s capture.Step) string { return nftables.Format(s) }
