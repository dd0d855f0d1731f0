package probe_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/dataplane/probe"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestAnAnswerFromTheProbePortIsNoProof(t *testing.T) {
	pod := testnet.Empty(t)
	var servers testnet.Servers
	defer servers.Close()
	if err := servers.Serve(pod, "app", 15002); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := pod.As(testnet.ProxyUser, func() error { return probe.Probe(ctx, capture.DefaultConfig(), capture.IPv4, 15002) })
	if err == nil || !strings.Contains(err.Error(), "was redirected") {
		t.Errorf("got %v", err)
	}
}
