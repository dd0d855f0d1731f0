package agent

import (
	"fmt"
	"log/slog"
	"net/http"
	"sync"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
)

// health turns the installer's outcomes into /readyz, metrics and one log line for each change.
type health struct {
	log     *slog.Logger
	metrics *metrics

	mu sync.Mutex
	// problem is empty while the plugin is installed.
	problem string
	standby bool
}

func newHealth(log *slog.Logger, m *metrics) *health {
	return &health{log: log, metrics: m, problem: "starting"}
}

func (h *health) set(status install.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	was := h.problem
	h.problem, h.standby = "", false
	if status.Err != nil {
		h.problem = status.Err.Error()
		h.metrics.ready.Set(0)
		if result, failed := installFailures[status.Stage]; failed {
			h.metrics.installs.WithLabelValues(result).Inc()
		}
		if h.problem != was {
			h.log.Warn("not ready: " + h.problem)
		}
		return
	}
	h.metrics.ready.Set(1)
	if was != "" || status.Wrote {
		h.metrics.installs.WithLabelValues(installSuccess).Inc()
	}
	if was != "" {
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
	return h.problem == ""
}

func (h *health) serveReady(w http.ResponseWriter, _ *http.Request) {
	h.mu.Lock()
	problem, standby := h.problem, h.standby
	h.mu.Unlock()
	switch {
	case standby:
		fmt.Fprintln(w, "standing by")
	case problem != "":
		http.Error(w, problem, http.StatusServiceUnavailable)
	default:
		fmt.Fprintln(w, "ready")
	}
}
