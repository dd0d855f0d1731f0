// Package repair checks that each mesh pod on the node is captured, reports one that is not in Events
// and a gauge, and fixes it in the configured way. It only ever adds rules where there are none.
//
// A check has three steps: examine the pod (examine.go), decide what to do in a function that has no
// side effects (decide.go), and do it (actions.go). The Controller runs the checks from a work queue.
package repair

import (
	"slices"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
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

// Config holds repair's own settings.
type Config struct {
	Mode Mode
	// RunningPods lets InPlace repair a pod whose application has started, which resets its connections.
	RunningPods bool
	// Interval is the time between two checks of every pod.
	Interval time.Duration
	// LabelKey and LabelValue are the label that mode Label sets.
	LabelKey, LabelValue string
	Validation           Validation
}

// Keys are the annotation and the label that a pod cache must keep track of for repair.
func (c Config) Keys() podcache.Keys {
	return podcache.Keys{Annotations: []string{c.Validation.Annotation}, Labels: []string{c.LabelKey}}
}

// Validation says how to recognise a pod whose init container found it uncaptured: the pod has
// Annotation, and InitContainer ended with ExitCode and Message. A zero value matches anything.
type Validation struct {
	Annotation, InitContainer, Message string
	ExitCode                           int
}

// failure returns the failed validation that the pod has not yet got past, or nil. As in Istio it must
// be of the run before the current one, so the container has been restarted at least once.
func (v Validation) failure(pod *podcache.Pod) *podcache.Exit {
	if v.Annotation != "" && !pod.HasAnnotation(v.Annotation) {
		return nil
	}
	for _, status := range pod.Init {
		validates := v.InitContainer == "" || status.Name == v.InitContainer
		if validates && !status.Current.Succeeded() && v.isFailure(status.Previous) {
			return status.Previous
		}
	}
	return nil
}

func (v Validation) isFailure(exit *podcache.Exit) bool {
	return exit != nil &&
		(v.ExitCode == 0 || exit.Code == v.ExitCode) &&
		(v.Message == "" || strings.TrimSpace(exit.Message) == strings.TrimSpace(v.Message))
}

func (v Validation) passed(pod *podcache.Pod) bool {
	return slices.ContainsFunc(pod.Init, func(status podcache.InitStatus) bool {
		return status.Name == v.InitContainer && status.Current.Succeeded()
	})
}
