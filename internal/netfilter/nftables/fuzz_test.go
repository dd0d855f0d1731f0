package nftables

import (
	"slices"
	"testing"

	"github.com/google/nftables/expr"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// FuzzDecode checks that a rule with any values in its tests is either not understood, or understood as one that is
// written and read back the same. The values need not be ones that we would write.
func FuzzDecode(f *testing.F) {
	f.Add(uint8(0), []byte{255, 255, 255, 0}, []byte{192, 0, 2, 0}, true)
	f.Add(uint8(0), []byte{}, []byte{198, 51}, false)
	f.Add(uint8(1), []byte{}, bigEndian16(15008), true)
	f.Add(uint8(2), native32(0xfff), native32(0x539), true)
	f.Add(uint8(3), native32(0xfff), native32(0x111), false)
	f.Add(uint8(4), []byte{}, []byte("veth"), false)
	f.Add(uint8(5), []byte{}, native32(1337), false)
	loads := []expr.Any{
		&expr.Payload{Base: expr.PayloadBaseNetworkHeader, Offset: addrOffsets[capture.IPv4][1]},
		&expr.Payload{Base: expr.PayloadBaseTransportHeader, Offset: destPortOffset},
		meta(expr.MetaKeyMARK), connMark(), meta(expr.MetaKeyIIFNAME), meta(expr.MetaKeySKUID), meta(expr.MetaKeyL4PROTO),
	}
	f.Fuzz(func(t *testing.T, load uint8, bits, value []byte, not bool) {
		if len(value) == 0 || len(value) > 16 || len(bits) > 16 {
			return // the kernel takes no such rule
		}
		exprs := []expr.Any{loads[int(load)%len(loads)]}
		if len(bits) > 0 {
			exprs = append(exprs, mask(bits))
		}
		first, ok := decode(capture.IPv4, append(exprs, compare(not, value), &expr.Verdict{Kind: expr.VerdictAccept}), nil)
		if !ok {
			return
		}
		planned := plannedRule{Rule: first, family: capture.IPv4}
		written, err := encode(planned)
		if err != nil {
			t.Fatal(err)
		}
		written = slices.DeleteFunc(written, func(e expr.Any) bool {
			_, isCounter := e.(*expr.Counter)
			return isCounter
		})
		second, ok := decode(capture.IPv4, written, nil)
		if want, got := ruleText(planned), ruleText(plannedRule{Rule: second, family: capture.IPv4}); !ok || got != want {
			t.Errorf("%q reads back as %q", want, got)
		}
	})
}
