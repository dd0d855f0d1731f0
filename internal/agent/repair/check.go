package repair

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const (
	// tries is how often an action is attempted on one sandbox.
	tries      = 5
	firstRetry = 250 * time.Millisecond
	// repairTimeout keeps one hung iptables from holding up the node's other pods for long.
	repairTimeout = 10 * time.Second
)

const uncaptured = "the pod has no capture rules, so its traffic skips the proxy and mTLS"

// check examines one pod and does what its state calls for.
func (c *Controller) check(ctx context.Context, t *tracked, index func() *procscan.Index) {
	pod := t.pod
	if pod.Over || selfServed(pod) {
		t.state = ""
		return
	}
	if !isMesh(pod) {
		t.state = ""
		if err := c.config.outsiders().note(pod); err != nil {
			c.log.Debug("a pod outside the mesh could not be noted", "pod", pod.Ref().String(), "error", err)
		}
		c.evict(ctx, t)
		return
	}
	if !t.warned {
		t.warned = true
		for _, w := range sidecar.Warnings(pod.Pod, pod.Addrs) {
			c.say(t, w.Reason, w.Message)
		}
	}

	f := c.config.Examine(pod, index())
	reported := c.justCaptured(pod.Metadata.UID)
	if f.State == Unknown && index() == nil && (reported || t.state == Captured) {
		f.State = Captured
	}
	if f.State != t.state || f.sandbox != t.sandbox {
		t.enter(f.State, f.sandbox)
	}
	switch {
	case f.Err != nil:
		if c.config.Mode == InPlace {
			c.say(t, reasonRepairFailed, fmt.Sprintf("the pod's rules cannot be read: %v", f.Err))
		}
		c.evict(ctx, t)
	case f.State == Unknown && index() != nil && !reported:
		t.due = time.Now().Add(slowPoll)
		if time.Since(t.changed) < eagerFor {
			t.due = time.Now().Add(eagerPoll)
		}
	case f.Obstacle != "":
		c.say(t, reasonIncurable, "the pod is not captured, and repair cannot change that: "+f.Obstacle)
	case f.State == Captured:
		if failure := c.config.failure(pod); failure != nil && failure.StartedAt.After(t.since) {
			c.say(t, reasonIncurable, "the pod has capture rules but still fails validation; if its runtime has a network stack of its own, as Kata and gVisor do, "+
				useIstioInit+"; otherwise run istio-iptables inspect "+pod.Ref().String()+" in the node's istio-cni-node pod")
		}
	case f.State == Uncaptured:
		c.cure(ctx, t, f, index())
	}
}

func (t *tracked) enter(state State, sandbox string) {
	t.state, t.sandbox, t.since = state, sandbox, time.Now()
	t.saidSince, t.failures, t.retry, t.settled = nil, 0, time.Time{}, false
}

func (c *Controller) cure(ctx context.Context, t *tracked, f Finding, index *procscan.Index) {
	switch {
	case !t.pod.Starting && (c.config.Mode != InPlace || !c.config.RunningPods):
		c.sayAfresh(t, reasonNotCaptured, uncaptured+"; recreate it, or set repair.repairPods and repair.runningPods, which resets its connections")
	case c.config.Mode == Observe:
		c.sayAfresh(t, reasonNotCaptured, uncaptured+"; recreate it, or set repair.repairPods=true")
	case c.config.Mode != InPlace:
		c.evict(ctx, t)
	case t.mayTry():
		c.repair(ctx, t, f, index)
	}
}

// evict is Istio's delete or label mode, which go by validation alone.
func (c *Controller) evict(ctx context.Context, t *tracked) {
	switch {
	case c.config.failure(t.pod) == nil:
	case c.config.Mode == Delete && t.mayTry():
		c.deleteBroken(ctx, t)
	case c.config.Mode == Label && t.mayTry():
		c.labelBroken(ctx, t)
	}
}

func (t *tracked) mayTry() bool {
	if !t.settled && time.Now().Before(t.retry) {
		t.due = t.retry
		return false
	}
	return !t.settled
}

func (c *Controller) failed(t *tracked, reason, message string) {
	c.metrics.count(c.config.Mode, resultFail)
	if t.failures == 0 {
		c.sayAfresh(t, reason, message)
	}
	t.retry = time.Now().Add(firstRetry << t.failures)
	t.failures++
	if t.settled = t.failures >= tries; !t.settled {
		t.due = t.retry
	}
}

func (c *Controller) repair(ctx context.Context, t *tracked, f Finding, index *procscan.Index) {
	backend, err := c.inject(ctx, t, f, index)
	_, partial := errors.AsType[*capture.Mismatch](err)
	switch {
	case partial:
		c.sayAfresh(t, reasonIncurable, "only some of the pod's capture rules are left, and repair never changes rules that exist; recreate it")
		t.settled = true
	case errors.Is(err, procscan.ErrNone), errors.Is(err, errHasRules):
		t.due = time.Now().Add(eagerPoll) // the pod went, or the plugin got there first
	case err != nil:
		c.failed(t, reasonRepairFailed, fmt.Sprintf("%s, and adding them failed: %v; recreate it", uncaptured, err))
	default:
		message := "the pod started without capture rules, and was given them in place (" + string(backend) + ")"
		if !t.pod.Starting {
			message = "the pod was running without capture rules, and was given them in place (" + string(backend) + "); connections that it had open may be reset"
		}
		c.metrics.count(InPlace, resultSuccess)
		c.sayAfresh(t, reasonRepaired, message)
		t.enter(Captured, t.sandbox)
	}
}

func (c *Controller) inject(ctx context.Context, t *tracked, f Finding, index *procscan.Index) (netfilter.Backend, error) {
	if index == nil {
		return "", fmt.Errorf("the agent cannot see the node's processes in %s", c.config.ProcDir)
	}
	box, err := index.Open(t.pod.Pod)
	if err != nil {
		return "", err
	}
	defer box.Close()
	// A shutdown must not leave half of the rules.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), repairTimeout)
	defer cancel()
	c.mu.Lock()
	choice := backendChoice{c.config.Backend, c.hostBackend, t.pod.UserNamespace}
	c.mu.Unlock()
	return addCapture(ctx, box, f.config, choice, c.log.With("pod", t.pod.Ref().String()))
}
