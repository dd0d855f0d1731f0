package iptables

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Versions differ in whether the counters come before the target or after it.
var countersPattern = regexp.MustCompile(` -c (\d+) (\d+)`)

// parseRule reads one line of `iptables -v -S`. A rule with anything that we never write is Unknown.
func parseRule(policy *netfilter.Policy, family capture.Family, chain capture.ChainName, line string) capture.Rule {
	live := capture.Live{Text: line}
	if at := countersPattern.FindStringSubmatchIndex(line); at != nil {
		live.Packets, _ = strconv.ParseUint(line[at[2]:at[3]], 10, 64)
		live.Bytes, _ = strconv.ParseUint(line[at[4]:at[5]], 10, 64)
		live.Text = line[:at[0]] + line[at[1]:]
	}
	conditions, targetText := live.Text, ""
	if at := strings.LastIndex(live.Text, " -j "); at >= 0 {
		conditions, targetText = live.Text[:at], live.Text[at+len(" -j "):]
	}
	jumpsToOurs := policy.Owns(capture.ChainName(targetText))
	live.Foreign = chain.BuiltIn() && !jumpsToOurs

	match, ok := parseMatch(strings.Fields(strings.TrimPrefix(conditions, "-A "+string(chain))))
	action := capture.Action{Kind: capture.Jump, Chain: capture.ChainName(targetText)}
	if !jumpsToOurs {
		action = parseTarget(family, targetText)
	}
	if !ok || action.Kind == capture.Unknown {
		return capture.Rule{Live: live}
	}
	return capture.Rule{Match: match, Action: action, Live: live}
}

func parseMatch(words []string) (m capture.Match, ok bool) {
	module := ""
	for len(words) > 0 {
		not := words[0] == "!"
		if not {
			words = words[1:]
		}
		if len(words) < 2 {
			return m, false
		}
		option, value := words[0], words[1]
		words = words[2:]
		switch option {
		case "-m":
			module, ok = value, slices.Contains([]string{"tcp", "udp", "multiport", "owner", "mark", "connmark", "conntrack"}, value)
		case "-p":
			m.Protocol = map[string]capture.Protocol{"tcp": capture.TCP, "6": capture.TCP, "udp": capture.UDP, "17": capture.UDP}[value]
			ok = !not && m.Protocol != 0
		case "-s":
			ok = add(&m.Source, not, netip.ParsePrefix, value)
		case "-d":
			ok = add(&m.Dest, not, netip.ParsePrefix, value)
		case "-i":
			ok = add(&m.In, not, capture.ParseInterface, value)
		case "-o":
			ok = add(&m.Out, not, capture.ParseInterface, value)
		case "--sport":
			ok = add(&m.SourcePort, not, parsePorts, value)
		case "--sports":
			ok = add(&m.SourcePort, not, parsePorts, strings.Split(value, ",")...)
		case "--dport":
			ok = add(&m.DestPort, not, parsePorts, value)
		case "--dports":
			ok = add(&m.DestPort, not, parsePorts, strings.Split(value, ",")...)
		case "--uid-owner":
			ok = add(&m.UID, not, parseNumber, value)
		case "--gid-owner":
			ok = add(&m.GID, not, parseNumber, value)
		case "--mark":
			if module == "connmark" {
				ok = addMark(&m.ConnMark, &m.ConnMarkMask, not, value)
			} else {
				ok = addMark(&m.Mark, &m.MarkMask, not, value)
			}
		case "--ctstate":
			for state, name := range stateNames {
				if name == value {
					m.State = state
				}
			}
			ok = !not && m.State != 0
		default:
			ok = false
		}
		if !ok {
			return m, false
		}
	}
	return m, m.Protocol != 0 || len(m.SourcePort.Items)+len(m.DestPort.Items) == 0
}

// add puts one condition's items into a set. Only negated conditions can be repeated and still be one set.
func add[T any](set *capture.Set[T], not bool, parse func(string) (T, error), texts ...string) bool {
	if len(set.Items) > 0 && (!set.Not || !not) {
		return false
	}
	set.Not = not
	for _, text := range texts {
		item, err := parse(text)
		if err != nil {
			return false
		}
		set.Items = append(set.Items, item)
	}
	return true
}

// addMark is add for a mark. All the marks of one set share a mask.
func addMark(set *capture.Set[uint32], mask *capture.Mask, not bool, text string) bool {
	mark, own, ok := parseMark(text)
	if !ok || len(set.Items) > 0 && own != *mask {
		return false
	}
	*mask = own
	return add(set, not, parseNumber, mark)
}

// parseMark splits VALUE or VALUE/MASK.
func parseMark(text string) (mark string, mask capture.Mask, ok bool) {
	mark, maskText, masked := strings.Cut(text, "/")
	if !masked {
		return mark, 0, true
	}
	bits, err := parseNumber(maskText)
	mask, ok = netfilter.MaskOf(bits)
	return mark, mask, ok && err == nil
}

func parseNumber(text string) (uint32, error) {
	n, err := strconv.ParseUint(text, 0, 32)
	return uint32(n), err
}

func parsePorts(text string) (capture.PortRange, error) {
	from, to, isRange := strings.Cut(text, ":")
	first, err := strconv.ParseUint(from, 10, 16)
	if err != nil || !isRange {
		return capture.Port(uint16(first)), err
	}
	last, err := strconv.ParseUint(to, 10, 16)
	return capture.PortRange{First: uint16(first), Last: uint16(last)}, err
}

// parseTarget picks the numbers out of the text, and returns the action that is written the same way.
// So whatever target can write is read, and nothing else is.
func parseTarget(family capture.Family, text string) capture.Action {
	var a capture.Action
	words := strings.Fields(text)
	for i := 1; i < len(words); i++ {
		// A bad mask or number fails the comparison below.
		value, mask, _ := parseMark(words[i])
		n, _ := parseNumber(value)
		switch words[i-1] {
		case "--to-ports", "--on-port":
			a.Port = uint16(n)
		case "--set-xmark", "--tproxy-mark":
			a.Mark, a.Mask = n, mask
		case "--zone":
			a.Zone = uint16(n)
		}
	}
	for a.Kind = capture.Unknown + 1; target(family, a) != unknownTarget; a.Kind++ {
		if a.Kind != capture.Jump && target(family, a) == text {
			return a
		}
	}
	return capture.Action{}
}
