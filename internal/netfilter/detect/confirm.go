package detect

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// ErrNotSeen is a write that reported success, but whose result the kernel does not show. iptables-restore
// does that when SELinux has replaced its input with /dev/null.
var ErrNotSeen = errors.New("the write reported success, but the kernel does not show it")

// Snapshot is one policy's tables on one backend, at one moment. Drivers take one after each write, so
// that success is reported only for rules that were seen.
type Snapshot struct {
	policy *netfilter.Policy
	tables map[capture.TableID]outline
}

// TakeSnapshot asks only the part of the kernel that the backend uses.
func TakeSnapshot(backend netfilter.Backend, policy *netfilter.Policy) (Snapshot, error) {
	return takeSnapshot(backend, policy, everyTable)
}

// takeSnapshot may leave out the tables that are not wanted.
func takeSnapshot(backend netfilter.Backend, policy *netfilter.Policy, wanted func(capture.TableID) bool) (Snapshot, error) {
	list := func() ([]outline, error) { return listNfTables(wanted) }
	if backend == netfilter.IptablesLegacy {
		list = listLegacy
	}
	outlines, err := list()
	s := Snapshot{policy, map[capture.TableID]outline{}}
	for _, o := range outlines {
		if o.backend == backend && (o.owner == nil || o.owner == policy) {
			s.tables[o.TableID] = o
		}
	}
	return s, err
}

// IsEmpty reports whether the backend had no table with capture chains.
func (s Snapshot) IsEmpty() bool { return len(s.tables) == 0 }

// Confirm returns ErrNotSeen unless each of the tables has its chains, and is hooked in wherever its rules say.
func Confirm(backend netfilter.Backend, policy *netfilter.Policy, written capture.Ruleset) error {
	s, err := takeSnapshot(backend, policy, func(id capture.TableID) bool { return len(written.Table(id).Chains) > 0 })
	if err != nil {
		return err
	}
	for _, want := range written {
		if err := s.shows(want); err != nil {
			return err
		}
	}
	return nil
}

// ConfirmChains returns ErrNotSeen unless nf_tables has each of the chains, in a table whose hooks are switched on.
func ConfirmChains(written []*nftables.Chain) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return err
	}
	defer conn.CloseLasting() //nolint:errcheck // nothing was written
	live, err := conn.ListChains()
	if err != nil {
		return fmt.Errorf("list the nf_tables chains: %w", err)
	}
	dormant, err := dormantTables(conn)
	if err != nil {
		return fmt.Errorf("list the nf_tables tables: %w", err)
	}
	for _, want := range written {
		if !slices.ContainsFunc(live, func(c *nftables.Chain) bool { return c.Name == want.Name && *c.Table == *want.Table }) {
			return fmt.Errorf("%w: the table %s has no chain %s", ErrNotSeen, want.Table.Name, want.Name)
		}
		if slices.Contains(dormant, *want.Table) {
			return fmt.Errorf("%w: the table %s is dormant, so nothing is hooked into it", ErrNotSeen, want.Table.Name)
		}
	}
	return nil
}

// ConfirmReplaced is Confirm for a table that was rewritten, or removed if want has no chains. The old
// rules were hooked in too, so it also requires that the table has changed since the earlier Snapshot.
func (s Snapshot) ConfirmReplaced(earlier Snapshot, want capture.Table) error {
	now, before := s.tables[want.TableID], earlier.tables[want.TableID]
	left := len(want.Chains) == 0 && slices.ContainsFunc(now.chains, s.policy.Owns)
	if left || before.tableOf(s.policy).InUse() && now.revision == before.revision {
		return fmt.Errorf("%w: the %v table still has its old rules", ErrNotSeen, want.TableID)
	}
	return s.shows(want)
}

func (s Snapshot) shows(want capture.Table) error {
	live := s.tables[want.TableID].tableOf(s.policy)
	entersRules := func(r capture.Rule) bool {
		target, _ := want.Chain(r.Action.Chain)
		return r.Action.Kind == capture.Jump && s.policy.Owns(target.Name) && len(target.Rules) > 0
	}
	for _, chain := range want.Chains {
		switch {
		case slices.Contains(s.policy.Hooks, chain.Name):
			if slices.ContainsFunc(chain.Rules, entersRules) && !slices.Contains(live.Hooked, chain.Name) {
				return fmt.Errorf("%w: nothing is hooked into %s in the %v table", ErrNotSeen, chain.Name, want.TableID)
			}
		case s.policy.Owns(chain.Name) && !slices.Contains(live.Chains, chain.Name):
			return fmt.Errorf("%w: the %v table has no chain %s", ErrNotSeen, want.TableID, chain.Name)
		}
	}
	return nil
}
