package probe

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"
)

// asKernelPrints is one end of a connection in /proc/net/tcp or tcp6.
func asKernelPrints(end netip.AddrPort) (text string) {
	for word := range slices.Chunk(end.Addr().AsSlice(), 4) {
		text += fmt.Sprintf("%08X", binary.NativeEndian.Uint32(word))
	}
	return fmt.Sprintf("%s:%04X", text, end.Port())
}

// FuzzSocketLine checks that a line of /proc/net/tcp which is understood reads the same once the kernel has printed it again.
func FuzzSocketLine(f *testing.F) {
	f.Add("  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode")
	f.Add("   0: 0100007F:3A99 00000000:0000 0A 00000000:00000000 00:00000000 00000000  1337        0 4711 1 0000000000000000 100 0 0 10 0")
	f.Add("   1: 0000000000000000FFFF0000070200C0:3A9E B80D0120000000000000000001000000:D431 01 00000000:00000000 00:00000000 00000000 0 0 4712")
	f.Fuzz(func(t *testing.T, line string) {
		first, ok := parseSocket(line)
		if !ok {
			return
		}
		state := "01"
		if first.listening {
			state = "0A"
		}
		again := fmt.Sprintf("0: %s %s %s 0:0 0:0 0 %d 0 1", asKernelPrints(first.local), asKernelPrints(first.remote), state, first.uid)
		if second, ok := parseSocket(again); !ok || second != first || !first.local.IsValid() || first.local.Addr().Is4In6() {
			t.Errorf("%q reads as %+v, and %q as %+v", line, first, again, second)
		}
	})
}
