package nftables

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"

	nft "github.com/google/nftables"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Text returns the rules as input for `nft -f`. It is for people: the Backend does not use it.
func Text(rules capture.Ruleset) []byte {
	var out bytes.Buffer
	for _, t := range rules {
		table, planned := tableOf(t.TableID), plan(t)
		fmt.Fprintf(&out, "table %s %s {\n", familyWord(t.Family), table.Name)
		const setText = "\tset %s {\n\t\ttype %s\n\t\tflags interval\n\t\telements = %s\n\t}\n"
		for _, set := range planned.ranges {
			fmt.Fprintf(&out, setText, set.name, addrTypes[t.Family].Name, braces(set.items, netip.Prefix.String))
		}
		for _, set := range planned.ports {
			fmt.Fprintf(&out, setText, set.name, nft.TypeInetService.Name, braces(set.items, capture.PortRange.String))
		}
		for _, c := range t.Chains {
			fmt.Fprintf(&out, "\tchain %s {\n", c.Name)
			if c.Name.BuiltIn() {
				fmt.Fprintf(&out, "\t\t%s\n", hookText(chainOf(table, t.Name, c.Name)))
			}
			for _, r := range planned.rules[c.Name] {
				fmt.Fprintf(&out, "\t\t%s comment %q\n", ruleText(t.Family, r), r.Cause.Setting)
			}
			out.WriteString("\t}\n")
		}
		out.WriteString("}\n")
	}
	return out.Bytes()
}

// Format returns one rule in nft's syntax.
func Format(s capture.Step) string { return ruleText(s.Table.Family, plannedRule{Rule: s.Rule}) }

func familyWord(family capture.Family) string {
	if family == capture.IPv6 {
		return "ip6"
	}
	return "ip"
}

func hookText(c *nft.Chain) string {
	if c.Hooknum == nil {
		return "no hook"
	}
	hook := fmt.Sprint(*c.Hooknum)
	switch *c.Hooknum {
	case *nft.ChainHookPrerouting:
		hook = "prerouting"
	case *nft.ChainHookOutput:
		hook = "output"
	}
	policy := "accept"
	if c.Policy != nil && *c.Policy == nft.ChainPolicyDrop {
		policy = "drop"
	}
	return fmt.Sprintf("type %s hook %s priority %d; policy %s;", c.Type, hook, *c.Priority, policy)
}

func ruleText(family capture.Family, r plannedRule) string {
	var words []string
	m, ip, protocol := r.Match, familyWord(family), r.Match.Protocol.String()
	number := func(n uint32) string { return fmt.Sprint(n) }
	link := func(i capture.Interface) string { return `"` + strings.Replace(i.String(), "+", "*", 1) + `"` }
	words = conditions(words, ip+" saddr", "", m.Source, netip.Prefix.String)
	words = conditions(words, ip+" daddr", r.destSet, m.Dest, netip.Prefix.String)
	words = conditions(words, "iifname", "", m.In, link)
	words = conditions(words, "oifname", "", m.Out, link)
	if m.Protocol != 0 && len(m.SourcePort.Items)+len(m.DestPort.Items) == 0 {
		words = append(words, "meta l4proto "+protocol)
	}
	words = conditions(words, protocol+" sport", "", m.SourcePort, capture.PortRange.String)
	words = conditions(words, protocol+" dport", r.portSet, m.DestPort, capture.PortRange.String)
	words = conditions(words, "meta skuid", "", m.UID, number)
	words = conditions(words, "meta skgid", "", m.GID, number)
	words = conditions(words, "meta mark", "", m.Mark, number)
	words = conditions(words, "ct mark", "", m.ConnMark, number)
	switch m.State {
	case capture.Established:
		words = append(words, "ct state established,related")
	case capture.Invalid:
		words = append(words, "ct state invalid")
	}
	return strings.Join(append(words, "counter", actionText(r.Action)), " ")
}

func conditions[T any](words []string, field, named string, set capture.Set[T], text func(T) string) []string {
	switch {
	case named != "":
		return append(words, field, "@"+named)
	case set.Not:
		for _, item := range set.Items {
			words = append(words, field, "!=", text(item))
		}
	case len(set.Items) == 1:
		return append(words, field, text(set.Items[0]))
	case len(set.Items) > 1:
		return append(words, field, braces(set.Items, text))
	}
	return words
}

func braces[T any](items []T, text func(T) string) string {
	var texts []string
	for _, item := range items {
		texts = append(texts, text(item))
	}
	return "{ " + strings.Join(texts, ", ") + " }"
}

func actionText(a capture.Action) string {
	switch a.Kind {
	case capture.Return:
		return "return"
	case capture.Jump:
		return "jump " + string(a.Chain)
	case capture.Accept:
		return "accept"
	case capture.Drop:
		return "drop"
	case capture.Redirect:
		return fmt.Sprintf("redirect to :%d", a.Port)
	case capture.TProxy:
		return fmt.Sprintf("tproxy to :%d meta mark set %d accept", a.Port, a.Mark)
	case capture.SetMark:
		return fmt.Sprintf("meta mark set %d", a.Mark)
	case capture.SaveMark:
		return "ct mark set meta mark"
	case capture.RestoreMark:
		return "meta mark set ct mark"
	case capture.SetZone:
		return fmt.Sprintf("ct zone set %d", a.Zone)
	}
	return "unknown"
}
