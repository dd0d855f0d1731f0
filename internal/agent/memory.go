package agent

import (
	"runtime"
	"runtime/debug"
	"sync"
	"time"
)

const (
	// gcPercent lets the heap grow by half between collections, where Go's default lets it double. With
	// 250 pods that saves 2 to 3 MB on every node, for about a tenth more of the little CPU that the agent uses.
	gcPercent = 50
	// hurriedGCPercent holds from an enrolment until hurryTime has passed without another.
	hurriedGCPercent = 200
	hurryTime        = 2 * time.Second
	// maxProcs is enough for repair's workers. The runtime keeps caches for each processor that it may
	// use, so without a limit the agent would take more memory the more cores its node has.
	maxProcs = 4
)

// limitMemoryUse tunes the Go runtime for a small heap. GOGC and GOMAXPROCS win if they are set. It returns
// a function to call when a pod is waiting for the agent.
func limitMemoryUse(env Environment) (hurry func()) {
	if env.get("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > maxProcs {
		runtime.GOMAXPROCS(maxProcs)
	}
	if env.get("GOGC") != "" {
		return func() {}
	}
	debug.SetGCPercent(gcPercent)
	return new(collectorPace).hurry
}

// collectorPace puts collections off while ambient pods are enrolled. Each enrolment makes about as much
// garbage as gcPercent allows, and the collection would add a fifth to the pod's ADD.
type collectorPace struct {
	mu sync.Mutex
	// calm is nil unless collections are being put off.
	calm *time.Timer
}

func (p *collectorPace) hurry() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.calm != nil {
		p.calm.Reset(hurryTime)
		return
	}
	debug.SetGCPercent(hurriedGCPercent)
	p.calm = time.AfterFunc(hurryTime, p.calmDown)
}

func (p *collectorPace) calmDown() {
	p.mu.Lock()
	p.calm = nil
	debug.SetGCPercent(gcPercent)
	p.mu.Unlock()
	debug.FreeOSMemory()
}
