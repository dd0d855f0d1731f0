package repair

import (
	"maps"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// reportLifetime is how long the plugin's word that it captured a pod is kept for the pod's checks.
const reportLifetime = 30 * time.Second

// pluginReports holds what repair learns from the plugin's reports. The zero value is ready for use.
type pluginReports struct {
	mu          sync.Mutex
	hostBackend netfilter.Backend
	// capturedAt is keyed by the pod's UID.
	capturedAt map[string]time.Time
}

func (p *pluginReports) record(report agentapi.Report) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if report.HostBackend != "" {
		p.hostBackend = netfilter.Backend(report.HostBackend)
	}
	maps.DeleteFunc(p.capturedAt, func(_ string, at time.Time) bool { return time.Since(at) > reportLifetime })
	if report.Result == agentapi.Captured {
		if p.capturedAt == nil {
			p.capturedAt = map[string]time.Time{}
		}
		p.capturedAt[report.Pod.UID] = time.Now()
	}
}

// lastHostBackend is the plugin's latest choice for an ordinary pod, or empty if it has reported none.
func (p *pluginReports) lastHostBackend() netfilter.Backend {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.hostBackend
}

func (p *pluginReports) recentlyCaptured(uid string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.capturedAt[uid]) < reportLifetime
}
