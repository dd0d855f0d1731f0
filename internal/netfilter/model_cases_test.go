package netfilter_test

import (
	"net/netip"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// modelCase shows one part of the rule model at work: a field of Match or Action, or a kind of action.
type modelCase struct {
	table capture.TableName
	rule  capture.Rule
	// change alters the field that the case is named for. A case for a kind of action has none, and is
	// compared with the same table without its rule.
	change func(*capture.Rule)
	// witness follows the rule, and shows what the rule did to a packet that it let go on.
	witness capture.Rule
	// packet is one whose trace the change alters. If it is inbound, the rule hangs from PREROUTING.
	packet capture.Packet
}

func set[T any](items ...T) capture.Set[T] { return capture.Set[T]{Items: items} }

func link(name string) capture.Set[capture.Interface] {
	parsed, err := capture.ParseInterface(name)
	if err != nil {
		panic(err)
	}
	return set(parsed)
}

// innerChain is the second chain of every case, which drops whatever jumps to it.
const innerChain capture.ChainName = "ISTIO_OUTPUT"

// modelCases has a case for every part of the model, and TestEveryPartOfTheModelHasACase keeps it so.
func modelCases(family capture.Family) map[string]modelCase {
	type rule = capture.Rule
	type match = capture.Match
	type action = capture.Action
	addrs := testnet.Of(family)
	leaving := capture.Packet{
		Protocol: capture.TCP, Source: netip.AddrPortFrom(addrs.Pod, 40000), Dest: netip.AddrPortFrom(addrs.Service(), 80),
		Interface: "eth0", UID: 1000, GID: 2000, Mark: 0x70539, ConnMark: 0x80111,
	}
	arriving := leaving
	arriving.Inbound, arriving.State = true, capture.Established
	podOnly := netip.PrefixFrom(addrs.Pod, addrs.Pod.BitLen())

	tcp, drop := match{Protocol: capture.TCP}, action{Kind: capture.Drop}
	redirect := action{Kind: capture.Redirect, Port: 15001}
	redirecting := func(packet capture.Packet, m match, change func(*match)) modelCase {
		m.Protocol = capture.TCP
		return modelCase{table: capture.NAT, rule: rule{Match: m, Action: redirect}, change: func(r *rule) { change(&r.Match) }, packet: packet}
	}
	// mangling drops the packet if it meets the witness's conditions once the action is done.
	mangling := func(a action, witness match, change func(*rule)) modelCase {
		return modelCase{table: capture.Mangle, rule: rule{Match: tcp, Action: a}, change: change, witness: rule{Match: witness, Action: drop}, packet: arriving}
	}
	markIs := func(mark uint32) match { return match{Mark: set(mark)} }
	connMarkIs := func(mark uint32) match { return match{ConnMark: set(mark)} }
	zoning := func(change func(*rule)) modelCase {
		return modelCase{table: capture.Raw, rule: rule{Match: tcp, Action: action{Kind: capture.SetZone, Zone: 1}}, change: change, packet: leaving}
	}
	widenMask := func(r *rule) { r.Action.Mask = 0xfffff }
	jump, never := action{Kind: capture.Jump, Chain: innerChain}, markIs(1)

	return map[string]modelCase{
		"Match.Source":       redirecting(leaving, match{Source: set(podOnly)}, func(m *match) { m.Source = set(addrs.Outside) }),
		"Match.Dest":         redirecting(leaving, match{Dest: set(addrs.Services)}, func(m *match) { m.Dest = set(addrs.Outside) }),
		"Match.In":           redirecting(arriving, match{In: link("eth+")}, func(m *match) { m.In = link("eth") }),
		"Match.Out":          redirecting(leaving, match{Out: link("eth0")}, func(m *match) { m.Out = link("eth1") }),
		"Match.Protocol":     redirecting(leaving, tcp, func(m *match) { m.Protocol = capture.UDP }),
		"Match.SourcePort":   redirecting(leaving, match{SourcePort: set(capture.Port(40000))}, func(m *match) { m.SourcePort = set(capture.Port(40001)) }),
		"Match.DestPort":     redirecting(leaving, match{DestPort: set(capture.PortRange{First: 70, Last: 80})}, func(m *match) { m.DestPort = set(capture.PortRange{First: 70, Last: 79}) }),
		"Match.UID":          redirecting(leaving, match{UID: set[uint32](1000)}, func(m *match) { m.UID = set[uint32](2000) }),
		"Match.GID":          redirecting(leaving, match{GID: set[uint32](2000)}, func(m *match) { m.GID = set[uint32](1000) }),
		"Match.Mark":         redirecting(leaving, markIs(0x70539), func(m *match) { m.Mark = set[uint32](0x539) }),
		"Match.ConnMark":     redirecting(leaving, connMarkIs(0x80111), func(m *match) { m.ConnMark = set[uint32](0x111) }),
		"Match.MarkMask":     redirecting(leaving, match{Mark: set[uint32](0x539), MarkMask: 0xfff}, func(m *match) { m.MarkMask = 0x10fff }),
		"Match.ConnMarkMask": redirecting(leaving, match{ConnMark: set[uint32](0x111), ConnMarkMask: 0xfff}, func(m *match) { m.ConnMarkMask = 0 }),
		"Match.State":        redirecting(arriving, match{State: capture.Established}, func(m *match) { m.State = capture.Invalid }),

		"Action.Kind":                   mangling(action{Kind: capture.SetMark, Mark: 7}, markIs(7), func(r *rule) { r.Action.Kind = capture.SetConnMark }),
		"Action.Chain":                  mangling(jump, never, func(r *rule) { r.Action.Chain = "EMPTY" }),
		"Action.Port":                   {table: capture.NAT, rule: rule{Match: tcp, Action: redirect}, change: func(r *rule) { r.Action.Port++ }, packet: leaving},
		"Action.Mark":                   mangling(action{Kind: capture.SetMark, Mark: 7}, markIs(7), func(r *rule) { r.Action.Mark++ }),
		"Action.Mask":                   mangling(action{Kind: capture.SetMark, Mark: 0x111, Mask: 0xfff}, markIs(0x70111), widenMask),
		"Action.Mask/of the connection": mangling(action{Kind: capture.SetConnMark, Mark: 0x222, Mask: 0xfff}, connMarkIs(0x80222), widenMask),
		"Action.Zone":                   zoning(func(r *rule) { r.Action.Zone++ }),

		"Return":      mangling(action{Kind: capture.Return}, tcp, nil),
		"Jump":        mangling(jump, never, nil),
		"Accept":      mangling(action{Kind: capture.Accept}, tcp, nil),
		"Drop":        mangling(drop, never, nil),
		"Redirect":    {table: capture.NAT, rule: rule{Match: tcp, Action: redirect}, packet: leaving},
		"TProxy":      mangling(action{Kind: capture.TProxy, Port: 15006, Mark: 7}, never, nil),
		"SetMark":     mangling(action{Kind: capture.SetMark, Mark: 7}, markIs(7), nil),
		"SetConnMark": mangling(action{Kind: capture.SetConnMark, Mark: 7}, connMarkIs(7), nil),
		"SaveMark":    mangling(action{Kind: capture.SaveMark}, connMarkIs(arriving.Mark), nil),
		"RestoreMark": mangling(action{Kind: capture.RestoreMark}, markIs(arriving.ConnMark), nil),
		"SetZone":     zoning(nil),
	}
}
