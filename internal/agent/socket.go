package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/mesh-capture/istio-cni/internal/agentapi"
	"github.com/mesh-capture/istio-cni/internal/podcache"
	"github.com/mesh-capture/istio-cni/internal/repair"
	"github.com/mesh-capture/istio-cni/internal/sandbox"
	"github.com/mesh-capture/istio-cni/internal/sidecar"
)

// socket keeps the agent reachable in the run directory.
type socket struct {
	runDir  string
	handler agentapi.Handler
	stop    context.CancelFunc
	served  sync.WaitGroup
}

// ensure listens, unless it does already and the socket's file is still there.
func (s *socket) ensure() error {
	if _, err := os.Lstat(filepath.Join(s.runDir, agentapi.SocketFile)); err == nil && s.stop != nil {
		return nil
	}
	s.close()
	listener, err := agentapi.Listen(s.runDir)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.served.Go(func() { agentapi.Serve(ctx, listener, s.handler) })
	return nil
}

func (s *socket) close() {
	if s.stop != nil {
		s.stop()
		s.served.Wait()
		s.stop = nil
	}
}

// handler answers the plugin and istio-iptables inspect.
type handler struct {
	pods    *podcache.Cache
	procDir string
	metrics *metrics
	log     *slog.Logger
	// repair is nil when it is off.
	repair *repair.Controller
}

func (h *handler) Pod(ctx context.Context, ref agentapi.PodRef) (sidecar.Pod, error) {
	pod, err := h.pods.Get(ctx, ref)
	if err != nil {
		return sidecar.Pod{}, err
	}
	return pod.Pod, nil
}

func (h *handler) Locate(ctx context.Context, ref agentapi.PodRef) (agentapi.Located, error) {
	pod, err := h.Pod(ctx, ref)
	if err != nil {
		return agentapi.Located{}, err
	}
	index, err := sandbox.Scan(h.procDir)
	if err != nil {
		return agentapi.Located{}, err
	}
	box, err := index.Open(pod)
	if errors.Is(err, sandbox.ErrNone) {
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
	h.log.Log(context.Background(), level, string(r.Result), attrs...)
}
