package nftables

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/google/nftables/expr"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// decode is the reverse of encode, for a rule without its counter and its test of the family. It also
// reads what the nft program makes of Text.
func decode(family capture.Family, exprs []expr.Any, sets map[string][]interval) (capture.Rule, bool) {
	var rule capture.Rule
	for len(exprs) > 0 {
		if action, ok := decodeAction(exprs); ok {
			rule.Action = action
			return rule, true
		}
		t, rest, ok := decodeTest(exprs[1:], sets)
		if !ok || !t.addTo(&rule.Match, family, exprs[0]) {
			break
		}
		exprs = rest
	}
	return capture.Rule{}, false
}

// test is what a rule asks of the field that it has just loaded.
type test struct {
	not    bool
	mask   []byte
	values []interval
}

func decodeTest(exprs []expr.Any, sets map[string][]interval) (t test, rest []expr.Any, ok bool) {
	if b, ok := at[*expr.Bitwise](exprs, 0); ok && !slices.ContainsFunc(b.Xor, func(x byte) bool { return x != 0 }) {
		t.mask, exprs = b.Mask, exprs[1:]
	}
	if len(exprs) == 0 {
		return t, nil, false
	}
	switch e := exprs[0].(type) {
	case *expr.Lookup:
		t.not, t.values = e.Invert, sets[e.SetName]
	case *expr.Range:
		t.not, t.values = e.Op == expr.CmpOpNeq, []interval{{e.FromData, e.ToData}}
	case *expr.Cmp:
		if upper, ok := at[*expr.Cmp](exprs, 1); ok && e.Op == expr.CmpOpGte && upper.Op == expr.CmpOpLte {
			t.values, exprs = []interval{{e.Data, upper.Data}}, exprs[1:]
		} else if e.Op == expr.CmpOpEq || e.Op == expr.CmpOpNeq {
			t.not, t.values = e.Op == expr.CmpOpNeq, []interval{{e.Data, e.Data}}
		}
	}
	return t, exprs[1:], len(t.values) > 0
}

func at[T expr.Any](exprs []expr.Any, index int) (e T, ok bool) {
	if index < len(exprs) {
		e, ok = exprs[index].(T)
	}
	return e, ok
}

func (t test) addTo(m *capture.Match, family capture.Family, load expr.Any) bool {
	value := t.values[0].first
	switch e := load.(type) {
	case *expr.Payload:
		return t.addPayload(m, family, e)
	case *expr.Ct:
		for state, bits := range stateBits {
			if e.Key == expr.CtKeySTATE && t.not && bytes.Equal(t.mask, native32(bits)) && bytes.Equal(value, native32(0)) {
				m.State = state
				return true
			}
		}
		return e.Key == expr.CtKeyMARK && addMarks(&m.ConnMark, &m.ConnMarkMask, t)
	case *expr.Meta:
		switch e.Key {
		case expr.MetaKeyL4PROTO:
			m.Protocol = capture.Protocol(value[0])
			return !t.not && t.mask == nil && len(t.values) == 1
		case expr.MetaKeyIIFNAME:
			return addValues(&m.In, t, interval.link)
		case expr.MetaKeyOIFNAME:
			return addValues(&m.Out, t, interval.link)
		case expr.MetaKeySKUID:
			return addValues(&m.UID, t, interval.number)
		case expr.MetaKeySKGID:
			return addValues(&m.GID, t, interval.number)
		case expr.MetaKeyMARK:
			return addMarks(&m.Mark, &m.MarkMask, t)
		}
	}
	return false
}

func (t test) addPayload(m *capture.Match, family capture.Family, e *expr.Payload) bool {
	if e.Base == expr.PayloadBaseTransportHeader {
		return e.Offset == sourcePortOffset && addValues(&m.SourcePort, t, interval.ports) ||
			e.Offset == destPortOffset && addValues(&m.DestPort, t, interval.ports)
	}
	// A prefix is a mask, or a load of only its leading bytes.
	size := family.Localhost().BitLen() / 8
	if len(t.values) == 1 && len(t.values[0].first) <= size {
		first, last := make([]byte, size), bytes.Repeat([]byte{0xff}, size)
		copy(first, t.values[0].first)
		copy(last, t.values[0].last)
		for n, bits := range t.mask[:min(len(t.mask), size)] {
			last[n] |= ^bits
		}
		t.mask, t.values = nil, []interval{{first, last}}
	}
	return e.Base == expr.PayloadBaseNetworkHeader &&
		(e.Offset == addrOffsets[family][0] && addValues(&m.Source, t, interval.prefix) ||
			e.Offset == addrOffsets[family][1] && addValues(&m.Dest, t, interval.prefix))
}

// addValues puts a test's values into a set. Only negated tests can be repeated and still be one set.
func addValues[T any](set *capture.Set[T], t test, convert func(interval) (T, bool)) bool {
	if t.mask != nil || len(set.Items) > 0 && (!set.Not || !t.not) {
		return false
	}
	set.Not = t.not
	for _, value := range t.values {
		item, ok := convert(value)
		if !ok {
			return false
		}
		set.Items = append(set.Items, item)
	}
	return true
}

// addMarks is addValues for a mark. All the marks of one set share a mask.
func addMarks(set *capture.Set[uint32], mask *capture.Mask, t test) bool {
	var own capture.Mask
	if len(t.mask) == 4 {
		var ok bool
		if own, ok = netfilter.MaskOf(binary.NativeEndian.Uint32(t.mask)); !ok {
			return false
		}
		t.mask = nil
	}
	if len(set.Items) > 0 && own != *mask {
		return false
	}
	*mask = own
	return addValues(set, t, interval.number)
}

func (i interval) number() (uint32, bool) {
	if len(i.first) != 4 || !bytes.Equal(i.first, i.last) {
		return 0, false
	}
	return binary.NativeEndian.Uint32(i.first), true
}

func (i interval) link() (capture.Interface, bool) {
	name, _, whole := strings.Cut(string(i.first), "\x00")
	if !whole {
		name += "+"
	}
	link, err := capture.ParseInterface(name)
	return link, err == nil && bytes.Equal(i.first, i.last)
}

// decodeAction reads the expressions that end a rule: it gives each a word, and looks the words up in
// actionShapes. The library drops tproxy, leaving only the port that was loaded for it, and it drops
// the register of a ct assignment.
func decodeAction(exprs []expr.Any) (capture.Action, bool) {
	var a capture.Action
	var shape []string
	var twoBytes []byte
	for _, e := range exprs {
		word := "other"
		switch e := e.(type) {
		case *expr.Immediate:
			if len(e.Data) == 2 {
				word, twoBytes = "16", e.Data
			} else if len(e.Data) == 4 {
				word, a.Mark = "32", binary.NativeEndian.Uint32(e.Data)
			}
		case *expr.Bitwise:
			if len(e.Mask) == 4 && len(e.Xor) == 4 {
				a.Mark = binary.NativeEndian.Uint32(e.Xor)
				// A bit that is both kept and in Xor would be flipped, which no Action does.
				if mask, ok := netfilter.MaskOf(^binary.NativeEndian.Uint32(e.Mask)); ok && a.Mark&^mask.Bits() == 0 {
					word, a.Mask = "change", mask
				}
			}
		case *expr.Verdict:
			word = map[expr.VerdictKind]string{expr.VerdictReturn: "return", expr.VerdictJump: "jump", expr.VerdictAccept: "accept", expr.VerdictDrop: "drop"}[e.Kind]
			a.Chain = capture.ChainName(e.Chain)
		case *expr.Redir:
			word = "redirect"
		case *expr.Meta:
			if e.Key == expr.MetaKeyMARK {
				word = map[bool]string{false: "mark", true: "set-mark"}[e.SourceRegister]
			}
		case *expr.Ct:
			word = map[expr.CtKey]string{expr.CtKeyMARK: "ct-mark", expr.CtKeyZONE: "ct-zone"}[e.Key]
			if e.Register == 0 || e.SourceRegister {
				word = "set-" + word
			}
		}
		shape = append(shape, word)
	}
	a.Kind = actionShapes[strings.Join(shape, " ")]
	switch a.Kind {
	case capture.Redirect, capture.TProxy:
		a.Port = binary.BigEndian.Uint16(twoBytes)
	case capture.SetZone:
		a.Zone = binary.NativeEndian.Uint16(twoBytes)
	}
	return a, a.Kind != capture.Unknown
}

// actionShapes has the expressions of each action. 16 and 32 are constants of that many bits.
var actionShapes = map[string]capture.ActionKind{
	"return":                     capture.Return,
	"jump":                       capture.Jump,
	"accept":                     capture.Accept,
	"drop":                       capture.Drop,
	"16 redirect":                capture.Redirect,
	"16 32 set-mark accept":      capture.TProxy,
	"32 set-mark":                capture.SetMark,
	"mark change set-mark":       capture.SetMark,
	"32 set-ct-mark":             capture.SetConnMark,
	"ct-mark change set-ct-mark": capture.SetConnMark,
	"mark set-ct-mark":           capture.SaveMark,
	"ct-mark set-mark":           capture.RestoreMark,
	"16 set-ct-zone":             capture.SetZone,
}
