// Package detect finds capture rules in the calling thread's network namespace, on every backend and
// whoever wrote them, without starting a process. It tells where they are, not what they say.
package detect

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Place is a part of the kernel that can hold the rules.
type Place string

// The places.
const (
	IptablesNFT    Place = "iptables-nft"
	IptablesLegacy Place = "iptables-legacy"
	Nftables       Place = "nftables"
	// IstioNftables is Istio's own inet tables. Each serves both families, and is listed under IPv4.
	IstioNftables Place = "istio-nftables"
)

// NftablesPrefix starts the names of our nftables tables, and of Istio's.
const NftablesPrefix = "istio-proxy-"

var tableNames = []capture.TableName{capture.Raw, capture.Mangle, capture.NAT}

// Table is a table that has capture chains.
type Table struct {
	capture.TableID
	Place Place
	// Chains lists the capture chains and the built-in ones, for a table in nf_tables.
	Chains []capture.ChainName
	// Hooked lists the built-in chains that jump to a capture chain with rules in it.
	Hooked []capture.ChainName
}

// Take lists the tables. In a new namespace it costs one netlink request and two small reads.
func Take() ([]Table, error) {
	tables, err := nfTables()
	if err != nil {
		return nil, fmt.Errorf("list the nf_tables chains: %w", err)
	}
	for _, family := range []capture.Family{capture.IPv4, capture.IPv6} {
		legacy, err := legacyTables(family)
		if err != nil {
			return nil, fmt.Errorf("list the legacy %v tables: %w", family, err)
		}
		tables = append(tables, legacy...)
	}
	return tables, nil
}

// In lists the tables in one place.
func In(place Place) ([]Table, error) {
	tables, err := Take()
	return slices.DeleteFunc(tables, func(t Table) bool { return t.Place != place }), err
}

func nfTables() ([]Table, error) {
	conn, err := nftables.New(nftables.AsLasting())
	var chains []*nftables.Chain
	if err == nil {
		defer conn.CloseLasting() //nolint:errcheck // nothing was written
		chains, err = conn.ListChains()
	}
	for _, absent := range []error{unix.EPROTONOSUPPORT, unix.EOPNOTSUPP, unix.EINVAL} {
		if errors.Is(err, absent) { // this kernel has no nf_tables
			return nil, nil
		}
	}
	if err != nil {
		return nil, err
	}

	var tables []Table
	for _, chain := range chains {
		found, ok := classify(chain)
		if !ok || slices.ContainsFunc(tables, func(t Table) bool { return t.Place == found.Place && t.TableID == found.TableID }) {
			continue
		}
		for _, c := range chains {
			if name := capture.ChainName(c.Name); *c.Table == *chain.Table && (name.Ours() || name.BuiltIn()) {
				found.Chains = append(found.Chains, name)
			}
		}
		if found.Hooked, err = hooked(conn, chain.Table, chains, found.Place); err != nil {
			return nil, err
		}
		tables = append(tables, found)
	}
	return tables, nil
}

func classify(chain *nftables.Chain) (Table, bool) {
	name, native := strings.CutPrefix(chain.Table.Name, NftablesPrefix)
	t := Table{TableID: capture.TableID{Family: capture.IPv4, Name: capture.TableName(name)}, Place: IptablesNFT}
	if native {
		t.Place = Nftables
	}
	switch family := chain.Table.Family; {
	case family == nftables.TableFamilyINet && native:
		t.Place = IstioNftables
	case family == nftables.TableFamilyIPv6:
		t.Family = capture.IPv6
	case family != nftables.TableFamilyIPv4:
		return t, false
	}
	return t, slices.Contains(tableNames, t.Name) && (native || capture.ChainName(chain.Name).Ours())
}

func hooked(conn *nftables.Conn, table *nftables.Table, chains []*nftables.Chain, place Place) ([]capture.ChainName, error) {
	var names []capture.ChainName
	for _, chain := range chains {
		if *chain.Table != *table || chain.Hooknum == nil {
			continue
		}
		name, ok := map[nftables.ChainHook]capture.ChainName{
			*nftables.ChainHookPrerouting: capture.Prerouting, *nftables.ChainHookOutput: capture.Output,
		}[*chain.Hooknum]
		if !ok {
			continue
		}
		rules, err := conn.GetRules(table, chain)
		if err != nil {
			return nil, err
		}
		leads := place == IstioNftables && len(rules) > 0
		for _, target := range jumps(rules) {
			if !leads && target.Ours() {
				inner, err := conn.GetRules(table, &nftables.Chain{Name: string(target)})
				if err != nil {
					return nil, err
				}
				leads = len(inner) > 0
			}
		}
		if leads {
			names = append(names, name)
		}
	}
	return names, nil
}

func jumps(rules []*nftables.Rule) []capture.ChainName {
	var targets []capture.ChainName
	for _, rule := range rules {
		for _, e := range rule.Exprs {
			if verdict, ok := e.(*expr.Verdict); ok && verdict.Kind == expr.VerdictJump {
				targets = append(targets, capture.ChainName(verdict.Chain))
			}
		}
	}
	return targets
}
