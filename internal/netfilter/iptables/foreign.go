package iptables

import (
	"reflect"
	"slices"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// classifyForeignRules looks again at the rules in the built-in chains that do not jump to ours. Two
// kinds matter. Istio puts some of a sidecar's rules there, and those must go when its chains do, or
// they would hide ours. And other software's rule may end the chain before our jump is reached.
func classifyForeignRules(t capture.Table) {
	byIstio := writtenByIstio(t)
	for _, c := range t.Chains {
		for i := range c.Rules {
			r := &c.Rules[i]
			if !r.Live.Foreign {
				continue
			}
			if byIstio && looksLikeIstioRule(t.Name, *r) {
				r.Live.Foreign = false
				continue
			}
			ends := r.Action.Kind == capture.Return || r.Action.Kind == capture.Accept
			r.Live.Bypass = ends && (sameMatch(r.Match, capture.Match{}) || sameMatch(r.Match, capture.Match{Protocol: capture.TCP})) &&
				slices.ContainsFunc(c.Rules[i:], func(later capture.Rule) bool { return later.Action.Kind == capture.Jump })
		}
	}
}

// writtenByIstio goes by rules that Istio writes and we never do.
func writtenByIstio(t capture.Table) bool {
	for _, c := range t.Chains {
		for _, r := range c.Rules {
			fromPrerouting := c.Name == capture.Prerouting && r.Action.Kind == capture.Jump
			if !c.Name.BuiltIn() && r.Match.UID.Not && len(r.Match.Out.Items) > 0 ||
				fromPrerouting && t.Name == capture.Mangle && r.Action.Chain == "ISTIO_INBOUND" ||
				fromPrerouting && len(r.Match.In.Items) > 0 && r.Action.Chain == "ISTIO_REDIRECT" {
				return true
			}
		}
	}
	return false
}

// looksLikeIstioRule is true of the rules that Istio puts in the built-in chains for excluded and virtual
// interfaces, and for TPROXY's marks. None of those has a mask, whereas other software's marks usually do.
func looksLikeIstioRule(table capture.TableName, r capture.Rule) bool {
	m := r.Match
	if !m.MarkMask.IsWhole() || !m.ConnMarkMask.IsWhole() || !r.Action.Mask.IsWhole() {
		return false
	}
	tproxy := table == capture.Mangle && m.Protocol == capture.TCP
	switch r.Action.Kind {
	case capture.Return:
		return len(m.In.Items)+len(m.Out.Items) == 1 &&
			(sameMatch(m, capture.Match{In: m.In, Out: m.Out}) || tproxy && len(m.Mark.Items) > 0)
	case capture.SetMark:
		return tproxy && len(m.Out.Items) > 0 && len(m.UID.Items)+len(m.GID.Items) > 0
	case capture.SaveMark, capture.RestoreMark:
		return tproxy && len(m.Mark.Items)+len(m.ConnMark.Items) > 0
	}
	return false
}

func sameMatch(a, b capture.Match) bool { return reflect.DeepEqual(a, b) }
