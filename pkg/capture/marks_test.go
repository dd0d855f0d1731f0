package capture

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// Rules here name only the low three bits of a mark. With two more bits to stand for the rest, every
// mark can be tried, which is what markClasses must be as good as.
func TestMarkClassesMissNoDifference(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	drawRule := func() Rule {
		r := Rule{Action: Action{Kind: []ActionKind{Return, Drop, SetMark, SetConnMark, SaveMark, RestoreMark}[random.IntN(6)]}}
		if r.Action.Kind == SetMark || r.Action.Kind == SetConnMark {
			r.Action.Mask = Mask(random.Uint32N(8))
			r.Action.Mark = random.Uint32N(8) & r.Action.Mask.Bits()
		}
		for _, field := range []struct {
			set  *Set[uint32]
			mask *Mask
		}{{&r.Match.Mark, &r.Match.MarkMask}, {&r.Match.ConnMark, &r.Match.ConnMarkMask}} {
			if random.IntN(2) == 0 {
				*field.mask = Mask(random.Uint32N(8))
				*field.set = Set[uint32]{Items: []uint32{random.Uint32N(8) & field.mask.Bits()}, Not: random.IntN(2) == 0}
			}
		}
		return r
	}
	table := func(rules []Rule) Table { return Table{TableID{IPv4, Mangle}, []Chain{{Name: Output, Rules: rules}}} }
	counts := map[bool]int{}
	for range 1000 {
		rules := []Rule{drawRule(), drawRule(), drawRule()}
		edited := slices.Clone(rules)
		edited[random.IntN(len(edited))] = drawRule()
		a, b := table(rules), table(edited)
		alike := true
		for marks := range uint32(1 << 10) {
			p := Packet{Mark: marks >> 5, ConnMark: marks & 0x1f}
			alike = alike && outcomeOf(a, p) == outcomeOf(b, p)
		}
		counts[alike]++
		if got := equivalent(a, b); got != alike {
			t.Fatalf("equivalent is %v for\n%+v\n%+v", got, rules, edited)
		}
	}
	if counts[true] == 0 || counts[false] == 0 {
		t.Errorf("the drawn tables were alike %d times and unlike %d times", counts[true], counts[false])
	}
}

func TestAProtocolThatNoPolicyUsesIsStillADifference(t *testing.T) {
	const sctp = 132
	id := TableID{IPv4, Mangle}
	dropping := Table{id, []Chain{{Name: Output, Rules: []Rule{{Match: Match{Protocol: sctp}, Action: Action{Kind: Drop}}}}}}
	if equivalent(dropping, Table{TableID: id}) {
		t.Error("a table that drops SCTP is equivalent to an empty one")
	}
}
