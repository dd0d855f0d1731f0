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

// layout is a table as nftables holds it, the same for netlink and for text.
type layout struct {
	rules  map[capture.ChainName][]plannedRule
	ranges []namedSet[netip.Prefix]
	ports  []namedSet[capture.PortRange]
}

type namedSet[T comparable] struct {
	name  string
	items []T
}

func plan(t capture.Table) layout {
	limit := func(n int) int {
		if n > maxPlainList {
			return math.MaxInt
		}
		return 1
	}
	l := layout{rules: map[capture.ChainName][]plannedRule{}}
	for _, c := range t.Chains {
		for _, r := range c.Rules {
			for _, part := range r.Split(limit(len(r.Match.Dest.Items)), limit(len(r.Match.DestPort.Items))) {
				planned := plannedRule{part, setName(&l.ranges, "ranges", part.Match.Dest), setName(&l.ports, "ports", part.Match.DestPort)}
				l.rules[c.Name] = append(l.rules[c.Name], planned)
				if part.Action.Kind == capture.TProxy {
					planned.Rule = tproxyGuard(part)
					l.rules[c.Name] = append(l.rules[c.Name], planned)
				}
			}
		}
	}
	return l
}

// setName returns the set that holds a list, if it needs one. Rules with the same list share it.
func setName[T comparable](sets *[]namedSet[T], kind string, list capture.Set[T]) string {
	if list.Not || len(list.Items) < 2 {
		return ""
	}
	for _, set := range *sets {
		if slices.Equal(set.items, list.Items) {
			return set.name
		}
	}
	name := fmt.Sprint(kind, len(*sets)+1)
	*sets = append(*sets, namedSet[T]{name, list.Items})
	return name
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
