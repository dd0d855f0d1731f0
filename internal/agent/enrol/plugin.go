package enrol

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// teardownTime is how long after the plugin's DEL the primary CNI has usually taken a sandbox's addresses away.
const teardownTime = time.Second

// Enrol does an ADD's work for an ambient pod. The annotation follows once it has returned.
func (c *Controller) Enrol(ctx context.Context, e agentapi.Enrolment) (backend string, err error) {
	c.agent.Hurry()
	defer func() { c.metrics.countAdd(err) }()
	netns, err := dataplane.FromFile(e.Netns)
	if err != nil {
		return "", err
	}
	fresh := &sandbox{netns: netns, runtimeID: e.SandboxID, addedAt: time.Now(), verifiedAt: time.Now()}
	m, pod, config, err := c.beginAdd(ctx, e.Pod)
	if err != nil {
		netns.Close()
		return "", err
	}
	defer c.checks.Add(m.uid)

	s := fresh
	if m.sandbox != nil && m.sandbox.netns.ID() == netns.ID() { // the runtime has repeated its ADD
		s = m.sandbox
		s.runtimeID = e.SandboxID
		netns.Close()
	} else {
		m.replaceSandbox(fresh)
	}
	s.refresh(e.Addrs)
	err = c.capture(ctx, m, pod, config)
	backend = string(s.backend)
	m.adds++
	m.endTurn()

	if err == nil {
		err = c.ztunnel.Wait(ctx, m.uid) // without the turn, so that ztunnel's snapshot can ask about this pod
	}

	m.turn <- struct{}{}
	defer m.endTurn()
	m.adds--
	s.acked = s.acked || err == nil
	// The runtime throws a new sandbox away when its ADD fails, and may not say so.
	if err != nil && m.sandbox == fresh && m.adds == 0 {
		c.dropSandbox(m)
	}
	return backend, err
}

// beginAdd returns the pod's member, with its turn taken.
func (c *Controller) beginAdd(ctx context.Context, ref agentapi.PodRef) (m *member, pod *podcache.Pod, config ambient.Config, err error) {
	select {
	case <-c.surveyed:
	case <-ctx.Done():
	}
	if !c.isSurveyed() {
		return nil, nil, config, remedy.Wrap(*c.waitingFor.Load(), "see the log of the istio-cni-node pod on this node")
	}
	pod, decision, err := c.lookUp(ctx, ref)
	if err != nil {
		return nil, nil, config, err
	}
	if !decision.Enrol {
		return nil, nil, config, remedy.New("it has just stopped being an ambient pod: "+decision.Reason, "the kubelet's next try starts it")
	}
	for {
		m = c.roster.admit(pod)
		if err := m.takeTurn(ctx); err != nil {
			return nil, nil, config, fmt.Errorf("wait for other work on this pod: %w", err)
		}
		if c.releasing.Load() {
			m.endTurn()
			return nil, nil, config, remedy.New("the node agent is being uninstalled", "the kubelet's next try starts the pod outside the mesh")
		}
		if c.roster.get(m.uid) == m { // or else a check forgot it while this waited
			return m, pod, decision.Config, nil
		}
		m.endTurn()
	}
}

// capture offers a new sandbox to ztunnel, and gives it its rules and its probes' exemption. Nothing runs in
// the sandbox yet, so none of the three need wait for another.
func (c *Controller) capture(ctx context.Context, m *member, pod *podcache.Pod, config ambient.Config) error {
	if err := c.offer(m, pod); err != nil {
		return err
	}
	exempted := make(chan error)
	go func() { exempted <- c.exempt(m) }()
	_, err := c.writeRules(ctx, m.sandbox, config, dataplane.Options{FamiliesAtOnce: true})
	return cmp.Or(err, <-exempted)
}

// Del lets go of a sandbox that the runtime is taking down, unless the pod has a newer one.
func (c *Controller) Del(gone agentapi.Sandbox) {
	if !c.isSurveyed() {
		return // the survey adopts no sandbox that has lost its addresses, and the interval drops one that does later
	}
	for _, uid := range c.roster.named(gone.Pod) {
		m := c.roster.get(uid)
		if m == nil {
			continue
		}
		m.turn <- struct{}{}
		id := dataplane.NamespaceID{Dev: gone.NetnsDev, Ino: gone.NetnsIno}
		switch s := m.sandbox; {
		case s == nil && (!m.claimed || id.Ino == 0): // a DEL with no namespace may be a repeat, for an earlier sandbox
		case s == nil, s.runtimeID != "" && s.runtimeID == gone.SandboxID, s.runtimeID == "" && s.netns.ID() == id:
			if s != nil {
				id = s.netns.ID()
			}
			m.retired = retiredSandbox{id, time.Now()}
			c.dropSandbox(m)
			c.checks.Add(uid)
		default:
			c.checks.AddAfter(uid, teardownTime)
		}
		m.endTurn()
	}
}

// RecordReport takes the plugin's report of an ADD. A pod outside the mesh that has been given a departed
// pod's address must not inherit the special source of its probes.
func (c *Controller) RecordReport(report agentapi.Report) {
	if c.isSurveyed() && !report.Ambient && report.Result != agentapi.Failed {
		_ = c.host.Evict(report.Addrs, report.Pod.UID) // the host reports its own failures, and keeps trying
	}
}
