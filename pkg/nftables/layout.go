package nftables

import (
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"slices"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Lists longer than this become sets, whose lookup does not slow as they grow. Shorter ones get a
// rule, and so a counter, for each item.
const maxPlainList = 4

// plannedRule is a rule as nftables holds it. A destination or port list of several items is the named set.
type plannedRule struct {
	capture.Rule
	destSet, portSet string
}

// plan lays out a table's rules by chain, the same way for netlink and for text.
func plan(t capture.Table) map[capture.ChainName][]plannedRule {
	limit := func(n int) int {
		if n > maxPlainList {
			return math.MaxInt
		}
		return 1
	}
	// Rules that share a list, as TPROXY's two for the included ports do, share a set.
	rangeSets, portSets := map[listKey[netip.Prefix]]string{}, map[listKey[capture.PortRange]]string{}
	chains := map[capture.ChainName][]plannedRule{}
	for _, c := range t.Chains {
		for _, r := range c.Rules {
			for _, part := range r.Split(limit(len(r.Match.Dest.Items)), limit(len(r.Match.DestPort.Items))) {
				chains[c.Name] = append(chains[c.Name],
					plannedRule{part, setName(rangeSets, "ranges", part.Match.Dest), setName(portSets, "ports", part.Match.DestPort)})
				if part.Action.Kind == capture.TProxy {
					guard := chains[c.Name][len(chains[c.Name])-1]
					guard.Rule = tproxyGuard(part)
					chains[c.Name] = append(chains[c.Name], guard)
				}
			}
		}
	}
	return chains
}

// tproxyGuard follows each tproxy rule. While the proxy is not listening, iptables' TPROXY drops the
// packet, but nftables' goes on to the next rule: the application would be reached without mTLS.
func tproxyGuard(r capture.Rule) capture.Rule {
	r.Action = capture.Action{Kind: capture.Drop}
	return r
}

// withoutGuards undoes that. A tproxy rule that has lost its guard is not one of ours.
func withoutGuards(rules []capture.Rule) []capture.Rule {
	for i := 0; i < len(rules); i++ {
		if rules[i].Action.Kind != capture.TProxy {
			continue
		}
		if want := tproxyGuard(rules[i]); i+1 < len(rules) && rules[i+1].Action == want.Action && reflect.DeepEqual(rules[i+1].Match, want.Match) {
			rules = slices.Delete(rules, i+1, i+2)
		} else {
			rules[i] = capture.Rule{Live: rules[i].Live}
		}
	}
	return rules
}

func setName[T any](names map[listKey[T]]string, kind string, set capture.Set[T]) string {
	if set.Not || len(set.Items) < 2 {
		return ""
	}
	key := listKey[T]{&set.Items[0], len(set.Items)}
	if names[key] == "" {
		names[key] = fmt.Sprintf("%s%d", kind, len(names)+1)
	}
	return names[key]
}

// listKey identifies a slice.
type listKey[T any] struct {
	first *T
	n     int
}
