package agent

import (
	"context"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/ownnode"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// firstAnswerWait is how long the installer waits to hear of the runtime and the DaemonSet before it goes on
// without. Where a drop-in will do, the wait keeps it from editing the primary CNI's file even once.
const firstAnswerWait = 3 * time.Second

// keeper is the part that runs the installer. It tells the installer what the API server and the plugin's
// reports say about the node, and passes each outcome on to readiness and the metrics.
type keeper struct {
	agent     *agent
	installer *install.Installer
	metrics   *metrics

	mu sync.Mutex
	// calledRuntime is the last runtime to have called the plugin through a drop-in.
	calledRuntime install.Runtime
}

func newKeeper(a *agent, h *handler, m *metrics) *keeper {
	k := &keeper{agent: a, installer: install.New(a.settings.install, a.log), metrics: m}
	h.reportReceivers = append(h.reportReceivers, func(report agentapi.Report) {
		if report.DropIn {
			k.update(true)
		}
	})
	return k
}

func (k *keeper) Run(ctx context.Context) error {
	a := k.agent
	defer k.metrics.setForm("")
	if err := a.node.Subscribe(ctx, func(ownnode.Node) { k.update(false) }); err != nil {
		return err
	}
	if a.settings.install.Chained {
		k.awaitFirstAnswers(ctx)
	}
	k.update(false)
	return k.installer.Run(ctx, func(status install.Status) {
		if err := a.socket.ensureListening(); err != nil && status.Err == nil {
			status.Stage, status.Err = install.StageWait, err
		}
		k.metrics.setForm(status.Placement.Form)
		a.health.set(status)
		k.update(false) // the DaemonSet's watch may have opened since
	})
}

func (k *keeper) awaitFirstAnswers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, firstAnswerWait)
	defer cancel()
	select {
	case <-ctx.Done():
	case <-k.agent.daemonSet.Synced():
	case <-k.agent.daemonSet.Refused():
	}
	select {
	case <-ctx.Done():
	case <-k.agent.node.Synced():
	case <-k.agent.node.Refused():
	}
}

// update gives the installer the latest that is known. dropInCalled is whether a call has just come through a drop-in.
func (k *keeper) update(dropInCalled bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	node, _ := k.agent.node.Get() // until it is found, the runtime is unknown
	now := install.Surroundings{Runtime: install.Runtime(node.Runtime), Watch: k.watch()}
	if dropInCalled {
		k.calledRuntime = now.Runtime
	}
	now.DropInCalled = now.Runtime != "" && k.calledRuntime == now.Runtime
	k.installer.SetSurroundings(now)
}

func (k *keeper) watch() install.DaemonSetWatch {
	if k.agent.daemonSet.Following() {
		return install.WatchOpen
	}
	select {
	case <-k.agent.daemonSet.Refused():
	case <-k.agent.daemonSet.Synced(): // the agent belongs to no DaemonSet
	default:
		return install.WatchPending
	}
	return install.WatchRefused
}
