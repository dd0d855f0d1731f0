package progress

import (
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/operator/cluster"
)

func show(width int) string {
	var out strings.Builder
	d := New(&out, "xterm")
	d.width = width
	d.Show(cluster.Event{Component: "Cni", Phase: cluster.Working, Text: "0 of 2 pods ready"})
	d.Show(cluster.Event{Component: "Cni", Phase: cluster.Working, Text: "0 of 2 pods ready"})
	d.Show(cluster.Event{Component: "Cni", Phase: cluster.Done, Text: "ready"})
	return out.String()
}

func TestALogGetsOnePlainLinePerChange(t *testing.T) {
	if got, want := show(0), "Cni: 0 of 2 pods ready\nCni: ready\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestATerminalIsRedrawnWithinItsWidth(t *testing.T) {
	const erase = "\x1b[1A\x1b[J"
	if got, want := show(14), "\\ Cni: 0 of 2\n"+erase+"| Cni: 0 of 2\n"+erase+"✔ Cni: ready\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
