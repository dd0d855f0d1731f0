package capture

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
)

// Ruleset is a pod's rules: at most one table for each family and name.
type Ruleset []Table

// Table returns the table with that ID, which has no chains if there is none.
func (rs Ruleset) Table(id TableID) Table {
	for _, t := range rs {
		if t.TableID == id {
			return t
		}
	}
	return Table{TableID: id}
}

// TableName is one of netfilter's stages.
type TableName string

// The tables, in the order that a packet meets them.
const (
	Raw    TableName = "raw"
	Mangle TableName = "mangle"
	NAT    TableName = "nat"
)

// TableID names a table.
type TableID struct {
	Family Family
	Name   TableName
}

func (id TableID) String() string { return fmt.Sprintf("%v %s", id.Family, id.Name) }

// Table holds chains, each of which comes before those that it jumps to.
type Table struct {
	TableID
	Chains []Chain
}

// Chain returns the chain of that name, and whether there is one.
func (t Table) Chain(name ChainName) (Chain, bool) {
	for _, c := range t.Chains {
		if c.Name == name {
			return c, true
		}
	}
	return Chain{Name: name}, false
}

// ChainName is a built-in chain or one of ours.
type ChainName string

// The built-in chains, where we add only jumps.
const (
	Prerouting ChainName = "PREROUTING"
	Output     ChainName = "OUTPUT"
)

// Our chains. They keep Istio's names, because runbooks grep for them.
const (
	chainPrerouting ChainName = "ISTIO_PREROUTING"
	chainInbound    ChainName = "ISTIO_INBOUND"
	chainVirtual    ChainName = "ISTIO_VIRTUAL"
	chainOutput     ChainName = "ISTIO_OUTPUT"
	chainIncluded   ChainName = "ISTIO_INCLUDED_GROUP"
	chainDNS        ChainName = "ISTIO_OUTPUT_DNS"
	chainInRedirect ChainName = "ISTIO_IN_REDIRECT"
	chainRedirect   ChainName = "ISTIO_REDIRECT"
	chainDivert     ChainName = "ISTIO_DIVERT"
	chainTProxy     ChainName = "ISTIO_TPROXY"
	chainDrop       ChainName = "ISTIO_DROP"
)

// actionChains carry out what the rule that jumps to them decided.
var actionChains = []ChainName{chainInRedirect, chainRedirect, chainDivert, chainTProxy, chainDrop}

var ourChains = append([]ChainName{chainPrerouting, chainInbound, chainVirtual, chainOutput, chainIncluded, chainDNS}, actionChains...)

// BuiltIn reports whether the kernel enters the chain.
func (n ChainName) BuiltIn() bool { return n == Prerouting || n == Output }

// Ours reports whether the chain belongs to sidecar capture. No other is ever changed or removed.
func (n ChainName) Ours() bool { return slices.Contains(ourChains, n) }

// Chain is a list of rules.
type Chain struct {
	Name  ChainName
	Rules []Rule
	// Otherwise explains a packet that gets to the end.
	Otherwise Cause
}

// Cause is the setting behind a rule, and what the rule is for.
type Cause struct {
	Setting Setting
	Why     string
}

// Rule does its Action to the packets that it matches.
type Rule struct {
	Match  Match
	Action Action
	Cause  Cause
	// Live is set on a rule that was read from the kernel.
	Live Live
}

// Live is what a backend saw of a rule.
type Live struct {
	Text           string
	Packets, Bytes uint64
	// Foreign marks a rule in a shared built-in chain that does not lead to our chains.
	Foreign bool
	// Bypass marks a Foreign rule that keeps every connection from a jump of ours after it.
	Bypass bool
}

// Protocol is an IP protocol number. The zero value is any protocol.
type Protocol uint8

// The protocols that rules name.
const (
	TCP Protocol = 6
	UDP Protocol = 17
)

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	}
	return fmt.Sprint(uint8(p))
}

// State is what connection tracking makes of a packet. The zero value is a new connection in a
// Packet, and any state in a Match.
type State uint8

// The states that rules name.
const (
	// Established includes related connections.
	Established State = iota + 1
	Invalid
)

// Set is a condition: a value is one of Items, or with Not is none of them. With no Items, every value passes.
type Set[T any] struct {
	Items []T
	Not   bool
}

func is[T any](items ...T) Set[T]    { return Set[T]{Items: items} }
func isNot[T any](items ...T) Set[T] { return Set[T]{Items: items, Not: true} }

// Match is the conditions that a packet must all meet. Ports need a Protocol.
type Match struct {
	Source, Dest         Set[netip.Prefix]
	In, Out              Set[Interface]
	Protocol             Protocol
	SourcePort, DestPort Set[PortRange]
	UID, GID             Set[uint32]
	Mark, ConnMark       Set[uint32]
	State                State
	// MarkMask and ConnMarkMask are the bits of each mark that are compared with Mark and ConnMark.
	MarkMask, ConnMarkMask Mask
}

// Mask selects the bits of a mark that a rule reads or sets. The zero value selects all of them.
type Mask uint32

// Bits returns the selected bits.
func (m Mask) Bits() uint32 {
	if m == 0 {
		return math.MaxUint32
	}
	return uint32(m)
}

// IsWhole reports whether every bit is selected.
func (m Mask) IsWhole() bool { return m.Bits() == math.MaxUint32 }

// assign returns old with the selected bits taken from value.
func (m Mask) assign(old, value uint32) uint32 { return old&^m.Bits() | value&m.Bits() }

// ActionKind is what a rule does.
type ActionKind uint8

// The actions.
const (
	// Unknown is a rule, read from the kernel, that these types cannot express.
	Unknown ActionKind = iota
	Return
	Jump
	Accept
	Drop
	Redirect
	// TProxy hands the packet to the socket on Port, marks it and accepts it.
	TProxy
	// SetMark sets the packet's mark to Mark, in the bits of Mask.
	SetMark
	// SaveMark copies the packet's mark to its connection, and RestoreMark copies it back.
	SaveMark
	RestoreMark
	// SetZone tracks the connection in conntrack zone Zone.
	SetZone
	// SetConnMark is SetMark for the connection's mark.
	SetConnMark
)

// Action is a kind with the fields that it uses.
type Action struct {
	Kind  ActionKind
	Chain ChainName
	Port  uint16
	Mark  uint32
	Zone  uint16
	Mask  Mask
}

// Split returns rules that together do what r does, for a backend that limits its lists. Each has at
// most maxRanges destinations, maxPorts destination ports, and one item of any other list. A list
// under Not stays whole, since all of it must hold at once.
func (r Rule) Split(maxRanges, maxPorts int) []Rule {
	rules := []Rule{r}
	rules = split(rules, 1, func(m *Match) *Set[Interface] { return &m.In })
	rules = split(rules, 1, func(m *Match) *Set[Interface] { return &m.Out })
	rules = split(rules, 1, func(m *Match) *Set[netip.Prefix] { return &m.Source })
	rules = split(rules, 1, func(m *Match) *Set[PortRange] { return &m.SourcePort })
	rules = split(rules, 1, func(m *Match) *Set[uint32] { return &m.UID })
	rules = split(rules, 1, func(m *Match) *Set[uint32] { return &m.GID })
	rules = split(rules, 1, func(m *Match) *Set[uint32] { return &m.Mark })
	rules = split(rules, 1, func(m *Match) *Set[uint32] { return &m.ConnMark })
	rules = split(rules, maxRanges, func(m *Match) *Set[netip.Prefix] { return &m.Dest })
	return split(rules, maxPorts, func(m *Match) *Set[PortRange] { return &m.DestPort })
}

// split divides one list, which all of the rules have in common.
func split[T any](rules []Rule, most int, field func(*Match) *Set[T]) []Rule {
	set := *field(&rules[0].Match)
	if set.Not || len(set.Items) <= most {
		return rules
	}
	parts := make([]Rule, 0, len(rules)*(len(set.Items)/most+1))
	for _, r := range rules {
		for items := range slices.Chunk(set.Items, most) {
			parts = append(parts, r)
			field(&parts[len(parts)-1].Match).Items = items
		}
	}
	return parts
}
