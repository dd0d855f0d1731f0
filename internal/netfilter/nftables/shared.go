package nftables

import (
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// NewIptablesTables lists the tables that iptables' nft flavour will have to create for these rules.
// iptables has no command that deletes a table, so after a failure that is left to DeleteIptablesTables.
func NewIptablesTables(rules capture.Ruleset) ([]capture.TableID, error) {
	live, err := new(nft.Conn).ListTables()
	if err != nil {
		return nil, err
	}
	var ids []capture.TableID
	for _, t := range rules {
		if !slices.ContainsFunc(live, func(l *nft.Table) bool { return isIptablesTable(l, t.TableID) }) {
			ids = append(ids, t.TableID)
		}
	}
	return ids, nil
}

// DeleteIptablesTables deletes those of the tables that exist and hold nothing but the policy's chains and the jumps to them.
func DeleteIptablesTables(policy *netfilter.Policy, ids []capture.TableID) error {
	if len(ids) == 0 {
		return nil
	}
	conn, err := nft.New(nft.AsLasting())
	if err != nil {
		return err
	}
	defer conn.CloseLasting() //nolint:errcheck // nothing was written
	tables, err := conn.ListTables()
	if err != nil {
		return err
	}
	var deletion batch
	for _, table := range tables {
		if !slices.ContainsFunc(ids, func(id capture.TableID) bool { return isIptablesTable(table, id) }) {
			continue
		}
		shared, err := holdsOthersRules(conn, table, policy)
		if err != nil {
			return err
		}
		if !shared {
			deletion.deleteTable(table)
		}
	}
	return deletion.commit()
}

func isIptablesTable(table *nft.Table, id capture.TableID) bool {
	return table.Name == string(id.Name) && table.Family == detect.NftablesFamily(id.Family)
}

func holdsOthersRules(conn *nft.Conn, table *nft.Table, policy *netfilter.Policy) (bool, error) {
	chains, err := conn.ListChainsOfTableFamily(table.Family)
	if err != nil {
		return false, err
	}
	jumpsToOurs := func(e expr.Any) bool {
		verdict, ok := e.(*expr.Verdict)
		return ok && policy.Owns(capture.ChainName(verdict.Chain))
	}
	for _, chain := range chains {
		if chain.Table.Name != table.Name || policy.Owns(capture.ChainName(chain.Name)) {
			continue
		}
		if chain.Hooknum == nil || chain.Policy != nil && *chain.Policy != nft.ChainPolicyAccept {
			return true, nil
		}
		rules, err := conn.GetRules(table, chain)
		if err != nil || slices.ContainsFunc(rules, func(r *nft.Rule) bool { return !slices.ContainsFunc(r.Exprs, jumpsToOurs) }) {
			return true, err
		}
	}
	return false, nil
}
