package istiod

import (
	"fmt"
	"math"
	"testing"
)

// FuzzIDRange checks that both of OpenShift's ways to write a namespace's range give its last ID, and that no
// text gives one that cannot be a user's.
func FuzzIDRange(f *testing.F) {
	f.Add(uint32(1000620000), uint16(9999), "1000630000/10000")
	f.Add(uint32(0), uint16(0), "0/0")
	f.Add(uint32(math.MaxInt32), uint16(0), "2147483647/2147483647")
	f.Fuzz(func(t *testing.T, first uint32, more uint16, other string) {
		if id, ok := lastOfRange(other); ok && (id < 0 || id >= math.MaxUint32) {
			t.Errorf("%q gives %d", other, id)
		}
		want := int64(first) + int64(more)
		if want > math.MaxInt32 {
			return
		}
		for _, list := range []string{fmt.Sprintf("%d/%d,%s", first, int(more)+1, other), fmt.Sprintf("%d-%d,%s", first, want, other)} {
			if got, ok := lastOfRange(list); !ok || got != want {
				t.Errorf("%q gives %d, %v; want %d", list, got, ok, want)
			}
		}
	})
}
