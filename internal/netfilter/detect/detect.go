// Package detect finds capture rules in the calling thread's network namespace, on every backend and
// whoever wrote them, without starting a process. It tells where they are and which policy they
// belong to, not what they say.
package detect

import (
	"fmt"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Table is a table that has some of a policy's chains. One that has chains of two policies is listed twice.
type Table struct {
	// An inet table is listed under both families, except that Istio's own are listed only under IPv4.
	capture.TableID
	Backend netfilter.Backend
	Policy  *netfilter.Policy
	// Chains lists the policy's chains and the built-in chains that it hooks into, as far as they exist.
	Chains []capture.ChainName
	// Hooked lists the built-in chains that jump to one of the policy's chains that has rules in it.
	Hooked []capture.ChainName

	listed listedChains
}

// InUse reports whether any packet can reach the policy's rules in this table.
func (t Table) InUse() bool { return len(t.Hooked) > 0 }

// Tables is what a namespace holds.
type Tables []Table

// Scan lists the tables. In a new namespace it costs one netlink request and two small reads.
func Scan() (Tables, error) {
	outlines, err := listNfTables(everyTable)
	if err != nil {
		return nil, err
	}
	legacy, err := listLegacy()
	if err != nil {
		return nil, err
	}
	outlines = append(outlines, legacy...)
	var tables Tables
	for _, o := range outlines {
		for _, policy := range o.policies(outlines) {
			tables = append(tables, o.tableOf(policy))
		}
	}
	return tables, nil
}

func everyTable(capture.TableID) bool { return true }

func listNfTables(wanted func(capture.TableID) bool) ([]outline, error) {
	outlines, err := nfTablesOutlines(wanted)
	if err != nil {
		return nil, fmt.Errorf("list the nf_tables chains: %w", err)
	}
	return outlines, nil
}

func listLegacy() (outlines []outline, err error) {
	for _, family := range []capture.Family{capture.IPv4, capture.IPv6} {
		found, err := legacyOutlines(family)
		if err != nil {
			return nil, fmt.Errorf("list the legacy %v tables: %w", family, err)
		}
		outlines = append(outlines, found...)
	}
	return outlines, nil
}

// On returns the tables that one backend holds.
func (ts Tables) On(backend netfilter.Backend) Tables {
	return slices.DeleteFunc(slices.Clone(ts), func(t Table) bool { return t.Backend != backend })
}

// Of returns one policy's tables.
func (ts Tables) Of(policy *netfilter.Policy) Tables {
	return slices.DeleteFunc(slices.Clone(ts), func(t Table) bool { return t.Policy != policy })
}

// Conflict returns a *netfilter.OtherPolicyError if another policy's table is in this policy's way: it is
// in use, or it has a chain that both policies would take for their own. Other leftovers do no harm.
func (ts Tables) Conflict(policy *netfilter.Policy) error {
	for _, t := range ts {
		sharesChain := t.Backend.IsIptablesFlavor() && slices.ContainsFunc(t.Chains, policy.Owns)
		if t.Policy != policy && (t.InUse() || sharesChain) {
			return &netfilter.OtherPolicyError{Found: t.Policy, Wanted: policy, Backend: t.Backend}
		}
	}
	return nil
}

// tableNames are the tables that a policy can have chains in.
var tableNames = []capture.TableName{capture.Raw, capture.Mangle, capture.NAT}

// outline is a table as the kernel shows it, before it is known whose chains it has.
type outline struct {
	capture.TableID
	backend netfilter.Backend
	// owner is set for an nftables table, whose name tells its policy. iptables' tables are everyone's.
	owner  *netfilter.Policy
	chains []capture.ChainName
	// entered lists, for each built-in chain, the chains that it jumps to and that have rules.
	entered map[capture.ChainName][]capture.ChainName
	// revision changes whenever the rules that are hooked in are replaced, and not as packets are counted.
	revision uint64
	listed   listedChains
}

// owners returns the policies that have a chain of this name.
func owners(chain capture.ChainName) []*netfilter.Policy {
	return slices.DeleteFunc(slices.Clone(netfilter.Policies), func(p *netfilter.Policy) bool { return !p.Owns(chain) })
}

func isCaptureChain(chain capture.ChainName) bool { return len(owners(chain)) > 0 }

// policies says whose chains the table has. In an iptables table only a chain that no other policy has
// is evidence. A table with none, as after a clean-up that was cut short, goes with the other tables
// of its backend, and is a sidecar's if they do not tell either.
func (o outline) policies(all []outline) []*netfilter.Policy {
	if o.owner != nil {
		return []*netfilter.Policy{o.owner}
	}
	if found := soleOwners(o.chains); len(found) > 0 {
		return found
	}
	var neighbours []capture.ChainName
	for _, other := range all {
		if other.backend == o.backend {
			neighbours = append(neighbours, other.chains...)
		}
	}
	if found := soleOwners(neighbours); len(found) > 0 {
		return found
	}
	return []*netfilter.Policy{netfilter.Sidecar}
}

// soleOwners returns each policy that is the only owner of one of the chains.
func soleOwners(chains []capture.ChainName) []*netfilter.Policy {
	var found []*netfilter.Policy
	for _, chain := range chains {
		if policies := owners(chain); len(policies) == 1 && !slices.Contains(found, policies[0]) {
			found = append(found, policies[0])
		}
	}
	return found
}

func (o outline) tableOf(policy *netfilter.Policy) Table {
	t := Table{TableID: o.TableID, Backend: o.backend, Policy: policy, listed: o.listed}
	for _, chain := range o.chains {
		if policy.Owns(chain) || slices.Contains(policy.Hooks, chain) {
			t.Chains = append(t.Chains, chain)
		}
	}
	for _, hook := range policy.Hooks {
		// Istio's own tables have chain names of their own, so any rule on the hook counts there.
		if slices.ContainsFunc(o.entered[hook], policy.Owns) || o.backend == netfilter.IstioNftables && len(o.entered[hook]) > 0 {
			t.Hooked = append(t.Hooked, hook)
		}
	}
	return t
}
