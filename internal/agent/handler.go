package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh"
)

// handler answers the plugin and istio-iptables inspect.
type handler struct {
	pods    *podcache.Cache
	procDir string
	metrics *metrics
	log     *slog.Logger
	// repair is nil when it is off.
	repair *repair.Controller
}

func (h *handler) Pod(ctx context.Context, ref agentapi.PodRef) (mesh.Pod, error) {
	pod, err := h.pods.Get(ctx, ref)
	if err != nil {
		return mesh.Pod{}, err
	}
	return pod.Pod, nil
}

func (h *handler) Locate(ctx context.Context, ref agentapi.PodRef) (agentapi.Located, error) {
	pod, err := h.Pod(ctx, ref)
	if err != nil {
		return agentapi.Located{}, err
	}
	index, err := procscan.Scan(h.procDir)
	if err != nil {
		return agentapi.Located{}, err
	}
	box, err := index.Open(pod)
	if errors.Is(err, procscan.ErrNone) {
		err = fmt.Errorf("%w; ask the agent on the node that kubectl get pod -o wide shows", err)
	}
	if err != nil {
		return agentapi.Located{}, fmt.Errorf("pod %s: %w", ref, err)
	}
	defer box.Close()
	return agentapi.Located{Pod: pod, Netns: box.SharedPath}, nil
}

func (h *handler) Report(r agentapi.Report) {
	h.metrics.countAdd(r)
	if h.repair != nil {
		h.repair.Heard(r)
	}
	level := slog.LevelInfo
	if r.Result == agentapi.Failed {
		level = slog.LevelError
	}
	attrs := []any{"pod", r.Pod.String(), "reason", r.Reason, "lookup", r.Step, "duration", r.Duration.String()}
	if r.Backend != "" {
		attrs = append(attrs, "backend", r.Backend)
	}
	if len(r.PassedOver) > 0 && r.Result != agentapi.Failed { // a failure's reason lists them already
		attrs = append(attrs, "passedOver", strings.Join(r.PassedOver, "; "))
	}
	h.log.Log(context.Background(), level, string(r.Result), attrs...)
}
