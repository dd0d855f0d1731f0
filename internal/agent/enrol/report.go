package enrol

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/podevents"
	"github.com/mesh-capture/istio-cni/internal/agent/ztunnel"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// The reasons of Events, besides those of the ambient package's warnings. Repair uses the first two too.
const (
	reasonRepaired    = "CaptureRepaired"
	reasonNotCaptured = "PodNotCaptured"
	reasonNotServed   = "ZtunnelUnavailable"
	reasonRefused     = "ZtunnelRefusedPod"
	reasonIncomplete  = "EnrolmentIncomplete"
	reasonNotReleased = "ReleaseFailed"
)

// patience is how long a trouble that tends to pass by itself lasts before the pod's owner is told. It
// outlasts a restart of ztunnel.
const patience = 30 * time.Second

var errRulesOutOfReach = remedy.New("none of the node's processes belongs to it, so any rules that it has cannot be removed", "recreate the pod")

// trouble is why a pod is not as it should be. Its zero value is none.
type trouble struct {
	reason string
	err    error
	// passing is set if it may well end by itself.
	passing bool
	since   time.Time
}

// report records how a check ended, asks for the annotation that follows from it, and tells the pod's owner
// of anything wrong. stepErr is the failure of what the check did.
func (c *Controller) report(m *member, rec record, decision ambient.Decision, stepErr error) {
	seen := c.observe(m, rec, decision)
	state, wanted := conclude(seen)
	if state == "" {
		m.trouble = trouble{}
		m.replaceSandbox(nil) // one that was found only because of a stray annotation
		c.publish(m, agentapi.AmbientPod{}, wanted)
		return
	}
	status := agentapi.AmbientPod{Pod: rec.pod.Ref(), State: state, Reason: decision.Reason, Config: decision.Config, Refusal: seen.ztunnel.Refusal}
	if s := m.sandbox; s != nil {
		status.Backend, status.Addrs = string(s.backend), s.addrs
	}

	now := c.troubleOf(rec, state, seen, stepErr)
	if now.reason == m.trouble.reason {
		now.since = m.trouble.since
	} else if now.err != nil {
		now.since = time.Now()
	}
	if m.trouble = now; now.err != nil {
		status.Problem = now.err.Error()
		if !now.passing || time.Since(now.since) >= patience {
			c.tell(m, rec.pod, podevents.Event{Reason: now.reason, Message: status.Problem, LossSeenAt: now.since})
		}
	}
	var warnings []mesh.Warning
	if decision.Enrol {
		warnings = slices.Concat(decision.Warnings, ambient.AddressWarnings(decision.Config, status.Addrs))
	}
	for _, warning := range warnings {
		if warning.Reason == mesh.CaptureImpossible && rec.pod.SandboxedRuntime() && seen.hasSandbox {
			status.State, status.Problem = agentapi.AmbientUncaptured, warning.Message
		}
	}
	for _, warning := range c.agent.Silenced.Filter(warnings) {
		c.tell(m, rec.pod, podevents.Event{Reason: warning.Reason, Message: warning.Message, Advice: true})
	}
	c.publish(m, status, wanted)
}

func (c *Controller) troubleOf(rec record, state agentapi.AmbientState, seen observation, stepErr error) trouble {
	switch {
	case state == agentapi.AmbientLeaving:
		err := cmp.Or(stepErr, rec.annotateErr)
		if err == nil && seen.claimed && !seen.hasSandbox && rec.pod.HasRunningContainer {
			err = errRulesOutOfReach
		}
		if err != nil {
			return trouble{reason: reasonNotReleased, passing: true, err: fmt.Errorf("the pod is no longer selected for ambient mode, but is still in the mesh: %w", err)}
		}
	case state == agentapi.AmbientNoSandbox:
		if rec.pod.HasRunningContainer && !rec.pod.Deleting {
			return trouble{reason: reasonNotCaptured, passing: true, err: remedy.New(
				"the pod is selected for ambient mode, but none of the node's processes belongs to it, so its capture cannot be checked or set up",
				"recreate the pod")}
		}
	case stepErr != nil && state == agentapi.AmbientUncaptured:
		return trouble{reason: reasonNotCaptured, err: fmt.Errorf("the pod is selected for ambient mode, but its traffic skips ztunnel and mTLS: %w", stepErr)}
	case stepErr != nil:
		return trouble{reason: reasonIncomplete, passing: true, err: fmt.Errorf("the pod's rules or its probes' exemption are not as they should be: %w", stepErr)}
	case seen.ztunnel.Refusal != "" && !seen.ztunnel.Acked && !seen.adding:
		return trouble{reason: reasonRefused, err: remedy.Wrap(&ztunnel.RefusedError{Text: seen.ztunnel.Refusal},
			"keep the pod's containers off ports 15001, 15006, 15008 and 15053, or label it %s=none", ambient.ModeLabel)}
	case state == agentapi.AmbientUncaptured:
		return trouble{reason: reasonNotCaptured, passing: true, err: c.unserved("the pod stays outside the mesh")}
	case state == agentapi.AmbientPending:
		return trouble{reason: reasonNotServed, passing: true, err: c.unserved("the pod's new connections may be refused")}
	case rec.annotateErr != nil:
		return trouble{reason: reasonIncomplete, passing: true, err: fmt.Errorf("the mesh's clients do not know to use mTLS with the pod: %w", rec.annotateErr)}
	}
	return trouble{}
}

func (c *Controller) unserved(consequence string) error {
	cause := ztunnel.ErrNoZtunnel
	if c.ztunnel.Connections() > 0 {
		cause = errors.New("ztunnel has not answered the node agent")
	}
	return remedy.Wrap(fmt.Errorf("%s, because %w", consequence, cause), "check the ztunnel pod on node %s, which connects only once it has reached istiod", c.agent.NodeName)
}

func (c *Controller) tellOfRepair(m *member, pod *podcache.Pod, damaged bool) {
	message := "the pod had started without its ambient capture rules, or lost them while no agent ran, so its traffic skipped ztunnel until now; " +
		"most often the plugin was missing from the node's CNI configuration, as after a reboot: see install-cni doctor"
	if damaged {
		message = "the pod's ambient capture rules had been changed or removed, and were put back; look for a container with NET_ADMIN that rewrites its firewall"
	}
	c.tell(m, pod, podevents.Event{Reason: reasonRepaired, Message: message, LossSeenAt: time.Now()})
}

// tell sends an event, unless the pod has had it.
func (c *Controller) tell(m *member, pod *podcache.Pod, e podevents.Event) {
	if !e.LossSeenAt.IsZero() {
		m.sent.ForgetLossesBefore(cmp.Or(m.trouble.since, e.LossSeenAt))
	}
	if m.sent.Add(pod.Ref(), e) {
		c.events.Send(pod.Ref(), e)
	}
}

// publish makes a check's findings known to queries, the gauges and the annotations' queue.
func (c *Controller) publish(m *member, status agentapi.AmbientPod, wanted wish) {
	c.roster.edit(m, func(rec *record) {
		// Nobody reads the annotation of a pod that has stopped and is about to go.
		going := rec.pod.Ended && rec.pod.Deleting
		if wanted != wishLeave && (going || wanted.value() == annotationOf(rec.pod)) {
			wanted = wishNothing
		}
		if wanted == wishNothing {
			rec.annotateErr = nil
		}
		// A wish that has not changed is in the queue already, perhaps waiting out a failure.
		if rec.wish != wanted && wanted != wishNothing {
			defer c.annotations.Add(m.uid)
		}
		rec.status, rec.wish, rec.checked = status, wanted, true
	})
}
