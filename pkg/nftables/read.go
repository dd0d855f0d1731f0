package nftables

import (
	"context"
	"fmt"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// damageChain is where Read reports what is wrong with a table or a hook rather than with a rule.
const damageChain capture.ChainName = "(table)"

// Read returns our tables, with their counters.
func (Backend) Read(context.Context) (capture.Ruleset, error) {
	found, err := detect.In(detect.Nftables)
	if err != nil || len(found) == 0 {
		return nil, err
	}
	conn, err := nft.New(nft.AsLasting())
	if err != nil {
		return nil, err
	}
	defer conn.CloseLasting() //nolint:errcheck // nothing was written
	var rules capture.Ruleset
	for _, t := range found {
		table, err := readTable(conn, t.TableID)
		if err != nil {
			return nil, fmt.Errorf("list the %v rules: %w", t.TableID, err)
		}
		rules = append(rules, table)
	}
	return rules, nil
}

func readTable(conn *nft.Conn, id capture.TableID) (capture.Table, error) {
	result := capture.Table{TableID: id}
	table, err := conn.ListTableOfFamily(tableOf(id).Name, tableOf(id).Family)
	if err != nil {
		return result, err
	}
	damage := capture.Chain{Name: damageChain}
	report := func(text string) { damage.Rules = append(damage.Rules, capture.Rule{Live: capture.Live{Text: text}}) }
	if table.Flags != 0 {
		report("the table has flags, such as dormant")
	}
	sets, err := readSets(conn, table)
	if err != nil {
		return result, err
	}
	chains, err := conn.ListChainsOfTableFamily(table.Family)
	if err != nil {
		return result, err
	}
	for _, live := range chains {
		if live.Table.Name != table.Name {
			continue
		}
		chain := capture.Chain{Name: capture.ChainName(live.Name)}
		if hookText(live) != hookText(chainOf(table, id.Name, chain.Name)) {
			report(fmt.Sprintf("chain %s has %s", live.Name, hookText(live)))
		}
		rules, err := conn.GetRules(table, live)
		if err != nil {
			return result, err
		}
		for _, rule := range rules {
			chain.Rules = append(chain.Rules, readRule(id.Family, rule, sets))
		}
		chain.Rules = withoutGuards(chain.Rules)
		result.Chains = append(result.Chains, chain)
	}
	if len(damage.Rules) > 0 {
		result.Chains = append(result.Chains, damage)
	}
	return result, nil
}

func readSets(conn *nft.Conn, table *nft.Table) (map[string][]interval, error) {
	sets, err := conn.GetSets(table)
	if err != nil {
		return nil, err
	}
	contents := map[string][]interval{}
	for _, set := range sets {
		if !set.Interval {
			continue
		}
		all, err := conn.GetSetElements(set)
		if err != nil {
			return nil, err
		}
		contents[set.Name] = intervals(all)
	}
	return contents, nil
}

func readRule(family capture.Family, live *nft.Rule, sets map[string][]interval) capture.Rule {
	var exprs []expr.Any
	var counter expr.Counter
	for _, e := range live.Exprs {
		if c, ok := e.(*expr.Counter); ok {
			counter = *c
		} else {
			exprs = append(exprs, e)
		}
	}
	rule, ok := decode(family, exprs, sets)
	if rule.Live.Text = ruleText(family, plannedRule{Rule: rule}); !ok {
		rule = capture.Rule{Live: capture.Live{Text: fmt.Sprintf("a rule that is not ours (handle %d)", live.Handle)}}
	}
	rule.Live.Packets, rule.Live.Bytes = counter.Packets, counter.Bytes
	return rule
}
