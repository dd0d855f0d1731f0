package detect

import (
	"errors"
	"math/bits"
	"slices"
	"strings"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// nfTablesOutlines covers the kernel's nf_tables, which holds the nftables backend's tables and also
// those of iptables' nft flavour.
func nfTablesOutlines(wanted func(capture.TableID) bool) ([]outline, error) {
	conn, err := nftables.New(nftables.AsLasting())
	var chains []*nftables.Chain
	if err == nil {
		defer conn.CloseLasting() //nolint:errcheck // nothing was written
		chains, err = conn.ListChains()
	}
	if lacksNfTables(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}

	var tables []nftables.Table
	chainsOf := map[nftables.Table][]*nftables.Chain{}
	for _, chain := range chains {
		if chainsOf[*chain.Table] == nil {
			tables = append(tables, *chain.Table)
		}
		chainsOf[*chain.Table] = append(chainsOf[*chain.Table], chain)
	}
	dormant := sync.OnceValues(func() ([]nftables.Table, error) { return dormantTables(conn) })
	var outlines []outline
	for _, table := range tables {
		listed := listedChains{}
		rulesOf := listed.lister(conn, &table)
		for _, o := range recognize(table) {
			o.listed = listed
			for _, chain := range chainsOf[table] {
				o.chains = append(o.chains, o.chainName(chain.Name))
			}
			if !wanted(o.TableID) || o.owner == nil && !slices.ContainsFunc(o.chains, isCaptureChain) {
				continue
			}
			switchedOff, err := dormant()
			if err == nil && !slices.Contains(switchedOff, table) {
				err = o.followHooks(rulesOf, chainsOf[table])
			}
			if err != nil {
				return nil, err
			}
			outlines = append(outlines, o)
		}
	}
	return outlines, nil
}

// Lister returns the rules of one of a table's chains.
type Lister func(chain string) ([]*nftables.Rule, error)

// ChainLister asks the kernel for each chain once. An inet table is looked at for both families, and a long chain is slow to list.
func ChainLister(conn *nftables.Conn, table *nftables.Table) Lister {
	return listedChains{}.lister(conn, table)
}

// listedChains has the rules of those chains of a table in nf_tables that have been listed, by their names there.
type listedChains map[string][]*nftables.Rule

func (listed listedChains) lister(conn *nftables.Conn, table *nftables.Table) Lister {
	return func(chain string) ([]*nftables.Rule, error) {
		if rules, known := listed[chain]; known {
			return rules, nil
		}
		rules, err := conn.GetRules(table, &nftables.Chain{Name: chain})
		if err == nil {
			listed[chain] = rules
		}
		return rules, err
	}
}

// lacksNfTables reports whether an error is the answer of a kernel that has no nf_tables.
func lacksNfTables(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL)
}

// dormantTables lists the tables whose hooks are switched off, each by only its name and family, as a chain names it.
func dormantTables(conn *nftables.Conn) (dormant []nftables.Table, err error) {
	tables, err := conn.ListTables()
	for _, t := range tables {
		// The library reads the flags in the machine's byte order, which may not be the network's.
		if (t.Flags|bits.ReverseBytes32(t.Flags))&unix.NFT_TABLE_F_DORMANT != 0 {
			dormant = append(dormant, nftables.Table{Name: t.Name, Family: t.Family})
		}
	}
	return dormant, err
}

// recognize starts an outline for each family that a table serves, if its name is one that can hold capture rules.
func recognize(table nftables.Table) []outline {
	o := outline{TableID: capture.TableID{Name: capture.TableName(table.Name)}, backend: netfilter.IptablesNFT}
	for _, policy := range netfilter.Policies {
		if name, found := strings.CutPrefix(table.Name, policy.TablePrefix); found {
			o.Name, o.backend, o.owner = capture.TableName(name), netfilter.Nftables, policy
		}
	}
	if !slices.Contains(tableNames, o.Name) {
		return nil
	}
	ipv4, ipv6 := o, o
	ipv4.Family, ipv6.Family = capture.IPv4, capture.IPv6
	switch inet := table.Family == nftables.TableFamilyINet; {
	case o.owner != nil && o.owner.Inet:
		if inet {
			return []outline{ipv4, ipv6}
		}
	case o.owner != nil && inet:
		ipv4.backend = netfilter.IstioNftables
		return []outline{ipv4}
	case table.Family == nftables.TableFamilyIPv4:
		return []outline{ipv4}
	case table.Family == nftables.TableFamilyIPv6:
		return []outline{ipv6}
	}
	return nil
}

func (o *outline) chainName(name string) capture.ChainName {
	if o.owner == nil {
		return capture.ChainName(name)
	}
	return o.owner.ChainFromNftables(name)
}

// followHooks fills in which chains the table's base chains lead to.
func (o *outline) followHooks(rulesOf Lister, chains []*nftables.Chain) error {
	o.entered = map[capture.ChainName][]capture.ChainName{}
	for _, chain := range chains {
		hook, ok := hookOf(chain)
		if !ok {
			continue
		}
		rules, err := rulesOf(chain.Name)
		if err != nil {
			return err
		}
		if o.backend == netfilter.IstioNftables && len(rules) > 0 {
			o.entered[hook] = append(o.entered[hook], hook)
			continue
		}
		for _, target := range o.jumpTargets(rules) {
			if !isCaptureChain(o.chainName(target)) {
				continue
			}
			inner, err := rulesOf(target)
			if err != nil {
				return err
			}
			if slices.ContainsFunc(inner, o.servesFamily) {
				o.entered[hook] = append(o.entered[hook], o.chainName(target))
			}
			for _, rule := range inner { // a table's handles only grow
				o.revision = max(o.revision, rule.Handle)
			}
		}
	}
	return nil
}

func hookOf(chain *nftables.Chain) (capture.ChainName, bool) {
	switch {
	case chain.Hooknum == nil:
	case *chain.Hooknum == *nftables.ChainHookPrerouting:
		return capture.Prerouting, true
	case *chain.Hooknum == *nftables.ChainHookOutput:
		return capture.Output, true
	}
	return "", false
}

func (o *outline) jumpTargets(rules []*nftables.Rule) []string {
	var targets []string
	for _, rule := range rules {
		for _, e := range rule.Exprs {
			if verdict, ok := e.(*expr.Verdict); ok && verdict.Kind == expr.VerdictJump && o.servesFamily(rule) {
				targets = append(targets, verdict.Chain)
			}
		}
	}
	return targets
}

func (o *outline) servesFamily(rule *nftables.Rule) bool {
	_, serves := ForFamily(rule.Exprs, o.Family)
	return serves
}

// ForFamily reports whether a rule applies to packets of a family, and if so returns its expressions
// without the tests of the family. In an inet table, a rule with no such test applies to both.
func ForFamily(exprs []expr.Any, family capture.Family) (rest []expr.Any, applies bool) {
	for i := 0; i < len(exprs); i++ {
		load, isMeta := exprs[i].(*expr.Meta)
		if isMeta && load.Key == expr.MetaKeyNFPROTO && i+1 < len(exprs) {
			if test, ok := exprs[i+1].(*expr.Cmp); ok && test.Op == expr.CmpOpEq {
				if !slices.Equal(test.Data, []byte{byte(NftablesFamily(family))}) {
					return nil, false
				}
				i++
				continue
			}
		}
		rest = append(rest, exprs[i])
	}
	return rest, true
}

// NftablesFamily returns the kernel's number for a family.
func NftablesFamily(family capture.Family) nftables.TableFamily {
	if family == capture.IPv6 {
		return nftables.TableFamilyIPv6
	}
	return nftables.TableFamilyIPv4
}
