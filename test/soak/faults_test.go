//go:build soak

package soak

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// faults injects faults into the node for as long as pods come and go.
type faults struct {
	*soak
	random   *rand.Rand
	counts   map[string]int
	rewrites int
	// lastAgent is the metrics of the agent that was not killed, from when the kills ended.
	lastAgent map[string]float64
}

func (f *faults) inject(t *testing.T) {
	f.random = rand.New(rand.NewPCG(*seed, 0))
	for f.working.Load() > 0 {
		if f.lastAgent == nil && float64(f.begun.Load()) >= killShare*float64(*total) {
			f.WaitForAgent(t)
			f.lastAgent = f.Metrics(t)
		}
		switch roll := f.random.IntN(10); {
		case roll < 2 && f.lastAgent == nil:
			f.killAgent(t)
		case roll < 7:
			f.rewritePrimary(t)
		case roll < 9:
			f.RotateToken(t, f.Agent(t))
			f.counts["tokens rotated"]++
		default:
			f.pauseAPIServer(t)
		}
		f.wait(3 * time.Second)
	}
}

func (f *faults) wait(atMost time.Duration) {
	time.Sleep(time.Duration(f.random.Int64N(int64(atMost))))
}

// killAgent often adds a second fault while the agent is away, since that is when they do harm.
func (f *faults) killAgent(t *testing.T) {
	agent := f.Agent(t)
	f.Kill(t, f.PID(t, agent, "install-cni"))
	f.counts["agents killed"]++
	switch f.random.IntN(4) {
	case 0:
		f.rewritePrimary(t)
	case 1:
		f.pauseAPIServer(t)
	}
	// A new pod has no back-off, which would soon reach minutes. The old pod's token dies with it.
	f.Delete(t, agent)
}

func (f *faults) rewritePrimary(t *testing.T) {
	f.rewrites++
	if err := f.WritePrimary(f.lastWrite()); err != nil {
		t.Fatal(err)
	}
	f.counts["rewrites of the primary's file"]++
}

func (f *faults) lastWrite() string {
	if f.rewrites == 0 {
		return testnode.PrimaryConfig
	}
	return testnode.PrimaryRevision(f.rewrites)
}

// pauseAPIServer sometimes outlasts the plugin's lookup timeout.
func (f *faults) pauseAPIServer(t *testing.T) {
	resume := f.PauseAPIServer(t)
	f.wait(12 * time.Second)
	resume()
	f.counts["API server pauses"]++
}
