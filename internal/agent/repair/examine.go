package repair

import (
	"fmt"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// State is whether a mesh pod's traffic reaches its proxy. It is a metric label.
type State string

// The states.
const (
	Captured   State = "captured"
	Uncaptured State = "uncaptured"
	// Unknown is a pod with no sandbox yet, or one that cannot be seen.
	Unknown State = "unknown"
)

// Finding is one look at a pod.
type Finding struct {
	// State is empty for a pod that the plugin is not meant to capture, or that is over.
	State State
	// Obstacle says why repair cannot cure an Uncaptured pod, and what can.
	Obstacle string
	// Err is why the rules of a pod with a sandbox could not be read.
	Err error

	config capture.Config
	// sandbox is the ID of the one that was looked at.
	sandbox string
}

const useIstioInit = "inject it with istio-init, from an istiod revision with pilot.cni.enabled=false"

// isMesh is true of a mesh pod with bad settings too.
func isMesh(pod *podcache.Pod) bool {
	decision, err := sidecar.Decide(pod.Pod)
	return err != nil || decision.Capture
}

// Examine looks at one pod and changes nothing. Without an index it goes by the pod's validation.
func (c Config) Examine(pod *podcache.Pod, index *procscan.Index) Finding {
	decision, settingsErr := sidecar.Decide(pod.Pod)
	if pod.Over || settingsErr == nil && !decision.Capture {
		return Finding{}
	}
	if pod.SandboxedRuntime() && !c.validated(pod) {
		return Finding{State: Uncaptured, Obstacle: fmt.Sprintf(
			"runtime class %s has a network stack of its own, which rules on the node do not reach; %s", pod.Spec.RuntimeClassName, useIstioInit)}
	}

	f := Finding{State: Unknown, config: decision.Config}
	excluded := slices.Contains(c.Excluded, pod.Metadata.Namespace)
	switch {
	case index != nil:
		f.look(pod, index)
	case c.validated(pod):
		f.State = Captured
	case c.failure(pod) != nil || excluded:
		f.State = Uncaptured
	}
	switch {
	case f.State != Uncaptured:
	case excluded:
		f.Obstacle = fmt.Sprintf("namespace %s is in excludeNamespaces, so the plugin skips its pods; take it off that list, or turn injection off there, and recreate the pod", pod.Metadata.Namespace)
	case settingsErr != nil:
		f.Obstacle = fmt.Sprintf("%v; correct that and recreate the pod", settingsErr)
	case pod.StatusAddedLater || c.outsiders().has(pod):
		f.Obstacle = "it became a mesh pod by an edit after it was created; recreate it"
	}
	return f
}

func (f *Finding) look(pod *podcache.Pod, index *procscan.Index) {
	box, err := index.Open(pod.Pod)
	if err != nil {
		return
	}
	defer box.Close()
	f.State, f.Err = stateOf(box, f.config)
	f.sandbox = box.ID
}
