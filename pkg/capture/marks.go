package capture

import (
	"math"
	"slices"
)

// markUse is a value that a rule compares a mark with, or gives to one, in some of its bits.
type markUse struct{ value, bits uint32 }

func marksIn(r Rule) []markUse {
	var uses []markUse
	for _, mark := range r.Match.Mark.Items {
		uses = append(uses, markUse{mark, r.Match.MarkMask.Bits()})
	}
	for _, mark := range r.Match.ConnMark.Items {
		uses = append(uses, markUse{mark, r.Match.ConnMarkMask.Bits()})
	}
	switch r.Action.Kind {
	case SetMark, SetConnMark:
		uses = append(uses, markUse{r.Action.Mark, r.Action.Mask.Bits()})
	}
	return uses
}

// maxMarkClasses is far above what any policy needs. Each new mask can double the number.
const maxMarkClasses = 1024

// markClasses returns one mark for each class of marks that the rules treat alike, or nil if there are too many.
//
// The masks cut a mark into fields, each of which a rule either uses whole or not at all. In each field
// the classes are the values that rules name, and the rest. The nth of the rest stands for them. Callers
// pick another n for the connection's mark than for the packet's, so that copying one to the other shows.
func markClasses(uses []markUse, n int) []uint32 {
	marks := []uint32{0}
	for _, field := range markFields(uses) {
		var values []uint32
		for _, use := range uses {
			if value := use.value & field; use.bits&field != 0 && !slices.Contains(values, value) {
				values = append(values, value)
			}
			if len(values) > maxMarkClasses {
				return nil
			}
		}
		if rest := unnamedValues(field, values, n); len(rest) > 0 {
			values = append(values, rest[len(rest)-1])
		}
		if len(marks)*len(values) > maxMarkClasses {
			return nil
		}
		var combined []uint32
		for _, mark := range marks {
			for _, value := range values {
				combined = append(combined, mark|value)
			}
		}
		marks = combined
	}
	return marks
}

// markFields divides a mark's 32 bits so that no mask cuts through a field.
func markFields(uses []markUse) []uint32 {
	fields := []uint32{math.MaxUint32}
	for _, use := range uses {
		for i, field := range fields {
			if inside := field & use.bits; inside != 0 && inside != field {
				fields[i] = inside
				fields = append(fields, field&^inside)
			}
		}
	}
	return fields
}

// unnamedValues returns up to n values of a field that are not in named.
func unnamedValues(field uint32, named []uint32, n int) []uint32 {
	var found []uint32
	// Counting down within the field's bits visits each of its values once, and ends at zero.
	for value := field; len(found) < n; value = (value - 1) & field {
		if !slices.Contains(named, value) {
			found = append(found, value)
		}
		if value == 0 {
			break
		}
	}
	return found
}
