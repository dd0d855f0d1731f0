package nftables

import (
	"fmt"
	"math"
	"net/netip"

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
			}
		}
	}
	return chains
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
