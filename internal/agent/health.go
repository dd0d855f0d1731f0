package agent

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/readyz"
)

// health turns the installer's outcomes into /readyz, metrics and one log line for each change.
type health struct {
	log     *slog.Logger
	metrics *metrics

	mu sync.Mutex
	// problem is why the plugin is not installed, or nil while it is.
	problem error
	// standby is whether this agent is waiting to take over from another, which counts as ready.
	standby bool
}

func newHealth(log *slog.Logger, m *metrics) *health {
	return &health{log: log, metrics: m, problem: errors.New("starting")}
}

func (h *health) set(status install.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	previous := h.problem
	h.problem, h.standby = status.Err, false
	if h.problem != nil {
		h.metrics.ready.Set(0)
		if result, failed := installFailures[status.Stage]; failed {
			h.metrics.installs.WithLabelValues(result).Inc()
		}
		if previous == nil || previous.Error() != h.problem.Error() {
			h.log.Warn("not ready: " + h.problem.Error())
		}
		return
	}
	h.metrics.ready.Set(1)
	if previous != nil || status.Wrote {
		h.metrics.installs.WithLabelValues(installSuccess).Inc()
	}
	if previous != nil {
		h.log.Info("ready: the plugin is installed")
	}
}

// standBy passes /readyz while another agent keeps the node.
func (h *health) standBy() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.standby {
		h.log.Info("ready: standing by to take over from the agent that keeps this node")
	}
	h.standby = true
}

func (h *health) installed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.problem == nil
}

func (h *health) serveReady(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	problem, standby := h.problem, h.standby
	h.mu.Unlock()
	switch {
	case standby:
		fmt.Fprintln(w, "standing by")
	case problem != nil:
		readyz.Refuse(w, r, problem)
	default:
		fmt.Fprintln(w, "ready")
	}
}
