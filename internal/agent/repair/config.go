// Package repair checks that each mesh pod on the node is captured, says so in Events and a gauge when
// one is not, and cures it in the configured way. It only ever adds rules where there are none.
package repair

import (
	"time"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// Mode is what is done to a pod without capture. It is a metric label.
type Mode string

// The modes.
const (
	// Observe only sends Events.
	Observe Mode = ""
	// InPlace gives the pod its rules.
	InPlace Mode = "repair"
	// Delete and Label wait for the pod to fail validation.
	Delete Mode = "delete"
	Label  Mode = "label"
)

// Config holds the settings.
type Config struct {
	Node string
	// ProcDir is the node's /proc. Without it a pod's rules cannot be seen, only its validation.
	ProcDir, RunDir string
	Mode            Mode
	// RunningPods lets InPlace repair a pod whose application has started, which resets its connections.
	RunningPods bool
	// Interval is the time between two checks of every pod.
	Interval time.Duration
	// Excluded and Backend are the plugin's.
	Excluded []string
	Backend  netfilter.Backend

	LabelKey, LabelValue string

	// A pod fails validation when it has Annotation, and InitContainer ended with ExitCode and Message.
	// A zero value matches anything.
	Annotation, InitContainer, Message string
	ExitCode                           int
}
