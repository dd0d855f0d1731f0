package enrol

import (
	"context"
	"errors"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
)

// check brings one pod up to date. An error has it checked again soon.
func (c *Controller) check(ctx context.Context, m *member) error {
	c.scanAhead(ctx, m)
	if err := m.takeTurn(ctx); err != nil {
		return err
	}
	defer m.endTurn()
	rec := c.roster.read(m)
	if rec.deleted || rec.pod.Ended {
		c.finish(m, rec)
		return nil
	}
	decision, err := c.judgeCached(ctx, rec.pod)
	if err != nil {
		return err
	}
	endLeaving := func() {
		rec.withdrawnAt = time.Time{}
		c.roster.edit(m, func(rec *record) { rec.withdrawnAt = time.Time{} })
	}
	if !decision.Enrol {
		m.wasOutside = true
	} else if !rec.withdrawnAt.IsZero() { // it was labelled again while it was leaving
		endLeaving()
	}

	verify := m.sandbox != nil && rec.verifyAt.After(m.sandbox.verifiedAt)
	if decision.Enrol || m.claimed || annotationOf(rec.pod) != "" {
		c.trackSandbox(m, rec, verify)
	}
	if m.sandbox == nil && m.adds == 0 && !rec.listed {
		c.roster.forget(m, rec) // the watch may never tell of a pod that came and went while it was broken
		return nil
	}
	if m.sandbox == nil && m.claimed && c.roster.othersHave(c.exemptAddrs(m.uid), m.uid) {
		c.dropSandbox(m) // an earlier agent enrolled it, and its address has since gone to another pod
	}

	switch next := nextStep(c.observe(m, rec, decision)); next {
	case stepNone:
	case stepRelease:
		if err = c.release(ctx, m, rec.pod, decision); err == nil {
			endLeaving()
		}
	default:
		err = c.enrolRunning(ctx, m, rec.pod, decision, next, verify)
	}
	if ctx.Err() == nil {
		c.report(m, rec, decision, err)
	}
	return err
}

// annotationOf is empty for a value that no agent writes, such as the "disabled" of older manifests.
func annotationOf(pod *podcache.Pod) string {
	if value := pod.Metadata.Annotations[ambient.Redirection]; value == ambient.Enabled || value == ambient.Pending {
		return value
	}
	return ""
}

func (c *Controller) observe(m *member, rec record, decision ambient.Decision) observation {
	o := observation{
		selected: decision.Enrol, annotation: annotationOf(rec.pod), starting: rec.pod.Starting,
		claimed: m.claimed, adding: m.adds > 0,
	}
	if !rec.withdrawnAt.IsZero() {
		o.withdrawnFor = max(time.Since(rec.withdrawnAt), 1)
	}
	if s := m.sandbox; s != nil {
		if s.offered { // until then ztunnel's answer is about the sandbox before
			o.ztunnel = c.ztunnel.State(m.uid)
		}
		s.acked = s.acked || o.ztunnel.Acked
		o.hasSandbox, o.captured, o.wasCaptured, o.everAcked = true, s.captured, s.wasCaptured, s.acked
	}
	return o
}

// finish lets go of a pod that has ended or whose object is gone.
func (c *Controller) finish(m *member, rec record) {
	if m.sandbox != nil || m.claimed {
		c.dropSandbox(m)
	}
	if rec.deleted {
		c.roster.forget(m, rec)
		return
	}
	c.publish(m, agentapi.AmbientPod{}, wishAbsent)
}

// enrolRunning takes a pod that has a sandbox as far as the step says.
func (c *Controller) enrolRunning(ctx context.Context, m *member, pod *podcache.Pod, decision ambient.Decision, next step, verify bool) error {
	s := m.sandbox
	if verify {
		s.verifiedAt = time.Now()
	}
	if !s.offered {
		c.agent.Hurry()
		if err := c.offer(m, pod); err != nil {
			return err
		}
	}
	if next == stepOffer {
		return nil
	}
	// The probes' exemption comes before the rules that would otherwise redirect them. A joining pod waits for
	// it, but a pod that should have had rules all along gets them whatever becomes of its probes.
	exemptErr := c.exempt(m)
	if s.inherited {
		s.inherited = false
		s.keepEarlierRules(ctx, decision.Config)
	}
	if exemptErr != nil && next == stepJoin || s.rulesAreCurrent(decision.Config, verify) {
		return exemptErr
	}

	damaged := s.rulesAreCurrent(decision.Config, false) && s.rules.hasIPv6 == s.hasIPv6
	// A pod that is labelled while it starts does not wait for ztunnel, but it is joining all the same.
	joining := next == stepJoin || m.wasOutside && !s.wasCaptured && annotationOf(pod) == ""
	missed := !s.captured && !joining
	// A joining pod's rules are confirmed as those of an ADD are, and compared one by one at the next interval.
	result, err := c.writeRules(ctx, s, decision.Config, dataplane.Options{ReadBack: !joining, SpareConnections: joining})
	switch name := pod.Ref().String(); {
	case joining:
		c.metrics.count(operationJoin, err)
		if err == nil {
			c.log.Info("enrolled a running pod", "pod", name, "reason", decision.Reason, "backend", result.Backend)
		}
		if result.Unspared != nil {
			c.log.Warn("some of the pod's open connections may be reset", "pod", name, "error", result.Unspared)
		}
	case err == nil && !result.Changed:
	case err == nil && damaged && (pod.Deleting || c.hasNoProcess(pod)):
		// The runtime takes lo down, and its routes with it, before the plugin's DEL. That is nobody's fault.
		c.log.Debug("put back the rules of a pod that is being taken down", "pod", name)
	case damaged || missed || err != nil:
		c.metrics.count(operationRepair, err)
		if err == nil {
			c.tellOfRepair(m, pod, damaged)
		}
	default:
		c.log.Info("brought a pod's rules into line with its settings", "pod", name, "backend", result.Backend)
	}
	return errors.Join(err, exemptErr)
}

// release takes a running pod out of the mesh. The rules go first, since with no listener they would refuse
// its traffic; the probe set goes last, and so tells a later agent of a release that was cut short.
func (c *Controller) release(ctx context.Context, m *member, pod *podcache.Pod, decision ambient.Decision) (err error) {
	if m.sandbox != nil {
		_, err = removeRules(ctx, m.sandbox.netns)
	}
	c.metrics.count(operationLeave, err)
	if err != nil {
		return err
	}
	c.dropSandbox(m)
	c.log.Info("released a pod", "pod", pod.Ref().String(), "reason", decision.Reason)
	return nil
}
