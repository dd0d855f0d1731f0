package agent

import (
	"runtime"
	"runtime/debug"
)

const (
	// gcPercent lets the heap grow by half between collections, where Go's default lets it double. With
	// 250 pods that saves 2 to 3 MB on every node, for about a tenth more of the little CPU that the agent uses.
	gcPercent = 50
	// maxProcs is enough for repair's workers. The runtime keeps caches for each processor that it may
	// use, so without a limit the agent would take more memory the more cores its node has.
	maxProcs = 4
)

// limitMemoryUse tunes the Go runtime for a small heap. GOGC and GOMAXPROCS win if they are set.
func limitMemoryUse(env Environment) {
	if env.get("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	if env.get("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > maxProcs {
		runtime.GOMAXPROCS(maxProcs)
	}
}
