package plugin

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestAForcedFlavourIsUsed(t *testing.T) {
	r := newRuntime(t, nil)
	r.config["force_iptables_binary"] = "new"
	r.wantRefused("ADD", types.ErrInvalidNetworkConfig, "force_iptables_binary", "legacy or nft")
	r.config["force_iptables_binary"] = "legacy"
	r.wantOK("ADD")
	r.WantCaptured(true)
	r.Run("", "iptables-legacy", "-t", "nat", "-S", "ISTIO_OUTPUT")
}

// That is how iptables-restore behaves when SELinux has replaced its input with /dev/null.
func TestAnIptablesThatWritesNothingIsPassedOverAndRemembered(t *testing.T) {
	r, programs := newRuntime(t, nil), t.TempDir()
	calls := filepath.Join(programs, "calls")
	if err := os.WriteFile(filepath.Join(programs, "iptables-nft-restore"), []byte("#!/bin/sh\n: >"+calls+"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	for _, wantCalled := range []bool{true, false} {
		r.Fixture = testnet.NewFixture(t, capture.IPv4)
		r.wantOK("ADD", "PATH="+programs)
		r.WantCaptured(true)
		if called := os.Remove(calls) == nil; called != wantCalled {
			t.Errorf("iptables was called: %v, want %v", called, wantCalled)
		}
	}

	r.Fixture, r.config["backend"] = testnet.NewFixture(t, capture.IPv4), "iptables"
	if _, refusal := r.call("ADD", "PATH="+programs); refusal == nil || !strings.Contains(refusal.Msg, "the kernel does not show it") {
		t.Errorf("with no other backend, ADD gave %v", refusal)
	}
}
