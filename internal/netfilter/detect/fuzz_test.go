package detect

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"testing"
)

// laidOut is an entry of a legacy table as the kernel copies it out, with counters filled with one byte.
func (f legacyFamily) laidOut(matches []byte, target string, data []byte, counters byte) []byte {
	entry := make([]byte, f.matchesOffset)
	copy(entry[f.matchesOffset-16:], bytes.Repeat([]byte{counters}, 16))
	targetAt := f.matchesOffset + len(matches)
	header := make([]byte, targetData)
	copy(header[targetName:], target)
	entry = slices.Concat(entry, matches, header, data)
	binary.NativeEndian.PutUint16(entry[f.targetOffset:], uint16(targetAt))
	binary.NativeEndian.PutUint16(entry[f.targetOffset+2:], uint16(len(entry)))
	return entry
}

// FuzzLegacyTable checks that another program's rule, whatever it holds, hides neither the chain after it nor a change
// to itself, and that counting packets changes no checksum. The kernel vouches for the offsets, so those are sound.
func FuzzLegacyTable(f *testing.F) {
	f.Add([]byte("ERROR\x00ISTIO_OUTPUT"), "REDIRECT", []byte{1, 0, 0, 0})
	f.Add([]byte{}, "", []byte{0xfb, 0xff, 0xff, 0xff, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, matches []byte, target string, data []byte) {
		if len(matches)+len(data) > 4096 || len(data) < 4 || len(target) > 28 || strings.Contains(target, "\x00") {
			return
		}
		for _, family := range legacyFamilies {
			table := func(data []byte, counters byte) []byte {
				return append(family.laidOut(matches, target, data, counters), family.laidOut(nil, "ERROR", []byte("ISTIO_PRERT\x00"), counters)...)
			}
			entries := slices.Collect(family.walk(table(data, 0)))
			if len(entries) != 2 || entries[0].Target != target || !bytes.Equal(entries[0].Matches, matches) || !bytes.Equal(entries[0].TargetData, data) {
				t.Fatalf("the entries are %+v", entries)
			}
			if chains, _ := family.scan(make([]byte, infoLength), table(data, 0)); !slices.Contains(chains, "ISTIO_PRERT") {
				t.Errorf("the chains are %q", chains)
			}
			edited := append([]byte{^data[0]}, data[1:]...)
			if sum := family.checksum(table(data, 0)); sum != family.checksum(table(data, 7)) || sum == family.checksum(table(edited, 0)) {
				t.Error("the checksum follows the counters, or misses an edit")
			}
		}
	})
}
