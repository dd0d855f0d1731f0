package iptables

import (
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Whatever follows a chain's name, such as a comment that looks like counters, stays that rule's text.
func FuzzParseSaved(f *testing.F) {
	for _, rest := range []string{"-j RETURN", `-m comment --comment "x -c 1 2"`, `-m comment --comment "] -A OUTPUT"`, "COMMIT", "*raw"} {
		f.Add(rest)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		if strings.Contains(rest, "\n") {
			return
		}
		rule := "-A ISTIO_OUTPUT " + rest
		tables := parseSaved("# Generated\n*nat\n:ISTIO_OUTPUT - [0:0]\n[3:180] " + rule + "\nCOMMIT\n*mangle\n[0:0] " + rule + "\n")
		lines := tables[capture.NAT]["ISTIO_OUTPUT"]
		if len(tables) != 1 || len(tables[capture.NAT]) != 1 || len(lines) != 1 {
			t.Fatalf("want one rule in nat, and not the table that was cut short; got %q", tables)
		}
		live := parseRule(netfilter.Sidecar, capture.IPv4, "ISTIO_OUTPUT", lines[0]).Live
		if live.Text != rule || !slices.Equal([]uint64{live.Packets, live.Bytes}, []uint64{3, 180}) {
			t.Errorf("got %+v", live)
		}
	})
}
