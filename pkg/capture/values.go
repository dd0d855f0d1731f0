package capture

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// PortRange is the ports from First to Last, both included.
type PortRange struct{ First, Last uint16 }

// Port is the range of one port.
func Port(p uint16) PortRange { return PortRange{p, p} }

// Contains reports whether the port is in the range.
func (r PortRange) Contains(port uint16) bool { return r.First <= port && port <= r.Last }

func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// mergePorts returns the fewest ranges that cover the same ports, in order.
func mergePorts(ports []PortRange) []PortRange {
	var merged []PortRange
	for _, r := range slices.SortedFunc(slices.Values(ports), func(a, b PortRange) int { return cmp.Compare(a.First, b.First) }) {
		if last := len(merged) - 1; last >= 0 && int(r.First) <= int(merged[last].Last)+1 {
			merged[last].Last = max(merged[last].Last, r.Last)
		} else {
			merged = append(merged, r)
		}
	}
	return merged
}

// outermost returns the family's prefixes in order, without those that another contains.
func outermost(prefixes []netip.Prefix, family Family) []netip.Prefix {
	var sorted, kept []netip.Prefix
	for _, p := range prefixes {
		if FamilyOf(p.Addr()) == family {
			sorted = append(sorted, p.Masked())
		}
	}
	slices.SortFunc(sorted, netip.Prefix.Compare)
	for _, p := range sorted {
		if len(kept) == 0 || !kept[len(kept)-1].Contains(p.Addr()) {
			kept = append(kept, p)
		}
	}
	return kept
}

func hostPrefix(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

// Interface is an interface's name, or a prefix of names. Only ParseInterface makes one, so no other
// text can reach a rule through it. The zero value is every interface.
type Interface struct{ pattern string }

// lo is the loopback interface.
var lo = Interface{"lo"}

const maxInterfaceName = 15 // IFNAMSIZ less the final NUL

// ParseInterface reads a name such as eth0, or a prefix such as veth+.
func ParseInterface(s string) (Interface, error) {
	name := strings.TrimSuffix(s, "+")
	foreign := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("_.-@", r)
	}
	if s == "" || len(s) > maxInterfaceName || strings.HasPrefix(s, "-") || strings.ContainsFunc(name, foreign) {
		return Interface{}, remedy.New("is not an interface name of at most 15 letters, digits and _.-@", "write it like net1, or veth+ for a prefix")
	}
	if name == "" {
		return Interface{}, nil
	}
	return Interface{s}, nil
}

// Name returns the name, and whether it is a prefix of names.
func (i Interface) Name() (name string, prefix bool) {
	return strings.CutSuffix(i.String(), "+")
}

// Matches reports whether the named interface is, or starts with, this one.
func (i Interface) Matches(link string) bool {
	name, prefix := i.Name()
	return link == name || prefix && strings.HasPrefix(link, name)
}

func (i Interface) String() string { return cmp.Or(i.pattern, "+") }
