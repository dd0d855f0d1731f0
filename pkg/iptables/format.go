package iptables

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const (
	// multiport takes 15 ports, and a range counts as two.
	maxMultiport = 7
	// Lists up to this long get a rule for each item, so a default pod needs no multiport module.
	maxPlainPorts = 4
)

// Save returns the rules as iptables-save text. Where there are two families, each rule starts with -4
// or -6: the same text then loads into both iptables-restore and ip6tables-restore.
func Save(rules capture.Ruleset) []byte {
	var out bytes.Buffer
	mixed := slices.ContainsFunc(rules, func(t capture.Table) bool { return t.Family != rules[0].Family })
	for _, name := range []capture.TableName{capture.Raw, capture.Mangle, capture.NAT} {
		tables := []capture.Table{
			rules.Table(capture.TableID{Family: capture.IPv4, Name: name}),
			rules.Table(capture.TableID{Family: capture.IPv6, Name: name}),
		}
		chains := ourChains(tables...)
		if len(chains) == 0 {
			continue
		}
		fmt.Fprintf(&out, "*%s\n", name)
		for _, chain := range chains {
			fmt.Fprintf(&out, ":%s - [0:0]\n", chain)
		}
		for _, t := range tables {
			prefix := ""
			if mixed {
				prefix = fmt.Sprintf("-%d ", t.Family)
			}
			appendChains(&out, prefix, t.Family, t.Chains)
		}
		out.WriteString("COMMIT\n")
	}
	return out.Bytes()
}

// Format returns the iptables-save lines of one rule, of which a rule with lists has several.
func Format(s capture.Step) string {
	var out bytes.Buffer
	appendChains(&out, "", s.Table.Family, []capture.Chain{{Name: s.Chain, Rules: []capture.Rule{s.Rule}}})
	return strings.TrimSuffix(out.String(), "\n")
}

func ourChains(tables ...capture.Table) []capture.ChainName {
	var names []capture.ChainName
	for _, t := range tables {
		for _, c := range t.Chains {
			if c.Name.Ours() && !slices.Contains(names, c.Name) {
				names = append(names, c.Name)
			}
		}
	}
	return names
}

// createScript adds tables of one family. -N fails where :CHAIN would flush, so a second run cannot
// double the jumps.
func createScript(tables []capture.Table) []byte {
	var out bytes.Buffer
	for _, t := range tables {
		fmt.Fprintf(&out, "*%s\n", t.Name)
		for _, chain := range ourChains(t) {
			fmt.Fprintf(&out, "-N %s\n", chain)
		}
		appendChains(&out, "", t.Family, t.Chains)
		out.WriteString("COMMIT\n")
	}
	return out.Bytes()
}

// replaceScript turns live into want in one commit. A jump that stays keeps its place among other
// software's rules, unless one of those bypasses it.
func replaceScript(live, want capture.Table) []byte {
	var out bytes.Buffer
	fmt.Fprintf(&out, "*%s\n", want.Name)
	for _, chain := range ourChains(live, want) {
		fmt.Fprintf(&out, ":%s - [0:0]\n", chain)
	}
	for _, name := range []capture.ChainName{capture.Prerouting, capture.Output} {
		have, _ := live.Chain(name)
		need, _ := want.Chain(name)
		need.Rules = slices.Clone(need.Rules)
		bypassed := slices.ContainsFunc(have.Rules, func(r capture.Rule) bool { return r.Live.Bypass })
		var byText []string // last, since each takes the first rule that matches and so shifts the numbers
		for i, r := range slices.Backward(have.Rules) {
			text := spec(want.Family, r)
			wanted := slices.IndexFunc(need.Rules, func(w capture.Rule) bool { return spec(want.Family, w) == text })
			switch {
			case r.Live.Foreign:
			case wanted >= 0 && !bypassed:
				need.Rules = slices.Delete(need.Rules, wanted, wanted+1)
			case r.Live.Text == "-A "+string(name)+text:
				byText = append(byText, text)
			default: // our spelling would not match it, and text from the kernel is never run
				fmt.Fprintf(&out, "-D %s %d\n", name, i+1)
			}
		}
		for _, text := range byText {
			fmt.Fprintf(&out, "-D %s%s\n", name, text)
		}
		verb := "-A"
		if bypassed {
			verb = "-I"
		}
		for _, r := range need.Rules {
			fmt.Fprintf(&out, "%s %s%s\n", verb, name, spec(want.Family, r))
		}
	}
	appendChains(&out, "", want.Family, slices.DeleteFunc(slices.Clone(want.Chains), func(c capture.Chain) bool { return c.Name.BuiltIn() }))
	for _, chain := range ourChains(live) {
		if _, kept := want.Chain(chain); !kept {
			fmt.Fprintf(&out, "-X %s\n", chain)
		}
	}
	out.WriteString("COMMIT\n")
	return out.Bytes()
}

func appendChains(out *bytes.Buffer, prefix string, family capture.Family, chains []capture.Chain) {
	for _, c := range chains {
		for _, r := range c.Rules {
			ports := maxMultiport
			if len(r.Match.DestPort.Items) <= maxPlainPorts {
				ports = 1
			}
			for _, part := range r.Split(1, ports) {
				out.WriteString(prefix + "-A " + string(c.Name) + spec(family, part) + "\n")
			}
		}
	}
}

// spec writes a split rule as iptables-save would, with a space before each word.
func spec(family capture.Family, r capture.Rule) string {
	var b strings.Builder
	m := r.Match
	number := func(n uint32) string { return strconv.FormatUint(uint64(n), 10) }
	hex := func(n uint32) string { return fmt.Sprintf("%#x", n) }
	writeEach(&b, "", "-s", m.Source, netip.Prefix.String)
	writeEach(&b, "", "-d", m.Dest, netip.Prefix.String)
	writeEach(&b, "", "-i", m.In, capture.Interface.String)
	writeEach(&b, "", "-o", m.Out, capture.Interface.String)
	if m.Protocol != 0 {
		b.WriteString(" -p " + m.Protocol.String())
	}
	writePorts(&b, m.Protocol, "--sport", m.SourcePort)
	writePorts(&b, m.Protocol, "--dport", m.DestPort)
	writeEach(&b, " -m owner", "--uid-owner", m.UID, number)
	writeEach(&b, " -m owner", "--gid-owner", m.GID, number)
	writeEach(&b, " -m mark", "--mark", m.Mark, hex)
	writeEach(&b, " -m connmark", "--mark", m.ConnMark, hex)
	if m.State != 0 {
		b.WriteString(" -m conntrack --ctstate " + stateNames[m.State])
	}
	return b.String() + " -j " + target(family, r.Action)
}

var stateNames = map[capture.State]string{capture.Established: "RELATED,ESTABLISHED", capture.Invalid: "INVALID"}

func writeEach[T any](b *strings.Builder, module, option string, set capture.Set[T], text func(T) string) {
	for _, item := range set.Items {
		b.WriteString(module)
		if set.Not {
			b.WriteString(" !")
		}
		b.WriteString(" " + option + " " + text(item))
	}
}

func writePorts(b *strings.Builder, protocol capture.Protocol, option string, set capture.Set[capture.PortRange]) {
	if len(set.Items) == 0 {
		return
	}
	module := protocol.String()
	if len(set.Items) > 1 {
		module, option = "multiport", option+"s"
	}
	var ports []string
	for _, r := range set.Items {
		ports = append(ports, strings.Replace(r.String(), "-", ":", 1))
	}
	whole := capture.Set[[]string]{Items: [][]string{ports}, Not: set.Not}
	writeEach(b, " -m "+module, option, whole, func(ports []string) string { return strings.Join(ports, ",") })
}

const (
	wholeMark = "0xffffffff"
	bothMasks = " --nfmask " + wholeMark + " --ctmask " + wholeMark
)

func target(family capture.Family, a capture.Action) string {
	switch a.Kind {
	case capture.Return:
		return "RETURN"
	case capture.Jump:
		return string(a.Chain)
	case capture.Accept:
		return "ACCEPT"
	case capture.Drop:
		return "DROP"
	case capture.Redirect:
		return fmt.Sprintf("REDIRECT --to-ports %d", a.Port)
	case capture.TProxy:
		anywhere := netip.PrefixFrom(family.Localhost(), 0).Masked().Addr()
		return fmt.Sprintf("TPROXY --on-port %d --on-ip %v --tproxy-mark %#x/%s", a.Port, anywhere, a.Mark, wholeMark)
	case capture.SetMark:
		return fmt.Sprintf("MARK --set-xmark %#x/%s", a.Mark, wholeMark)
	case capture.SaveMark:
		return "CONNMARK --save-mark" + bothMasks
	case capture.RestoreMark:
		return "CONNMARK --restore-mark" + bothMasks
	case capture.SetZone:
		return fmt.Sprintf("CT --zone %d", a.Zone)
	}
	return "UNKNOWN" // iptables refuses it, which beats installing a rule that does something else
}
