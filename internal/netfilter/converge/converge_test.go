package converge

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// The kernel cannot be stopped between two tables, so this store can.
func TestEveryStepOfAChangeOfModeCaptures(t *testing.T) {
	redirect := capture.Rules(testnet.Mesh(t, testnet.Settings{capture.DropInvalid: "true"}), capture.IPv4)
	tproxy := capture.Rules(testnet.Mesh(t, testnet.Settings{capture.InterceptionMode: "TPROXY", capture.DNSCapture: "*"}), capture.IPv4)
	packet := capture.Packet{Inbound: true, Protocol: capture.TCP, Dest: netip.MustParseAddrPort("192.0.2.2:80"), Interface: "eth0"}
	live, interrupted := slices.Clone(redirect), errors.New("interrupted")
	store := Store{
		Read: func(context.Context) (capture.Ruleset, error) { return slices.Clone(live), nil },
		Replace: func(_ context.Context, id capture.TableID, _, want capture.Ruleset) error {
			live = append(slices.DeleteFunc(live, func(t capture.Table) bool { return t.TableID == id }), want...)
			if got := live.Trace(packet).Verdict; got.Port != 15006 {
				t.Errorf("after writing %v, an inbound connection is %v", id, got)
			}
			return interrupted
		},
	}
	for _, want := range []capture.Ruleset{tproxy, redirect} {
		for range 3 {
			if _, err := store.Apply(t.Context(), want, true); !errors.Is(err, interrupted) {
				t.Fatalf("got %v, want one table written", err)
			}
		}
		if err := store.Check(t.Context(), want); err != nil {
			t.Errorf("three interrupted runs left: %v", err)
		}
	}
}
