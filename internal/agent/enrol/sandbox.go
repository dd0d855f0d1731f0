package enrol

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/agent/ztunnel"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// settleTime is how long /proc may lag behind the runtime's calls: a new sandbox may have no process yet,
// and one that was taken down may still have some.
const settleTime = 15 * time.Second

// sandbox is a pod's network namespace, held open, and what has been done for it.
type sandbox struct {
	netns *dataplane.Namespace
	// runtimeID and addedAt are those of its ADD. They are zero for one that was found through /proc.
	runtimeID string
	addedAt   time.Time
	// addrs are those on which the kubelet reaches the pod, and exempt are those last put in the probe set.
	addrs, exempt []netip.Addr
	hasIPv6       bool

	// offered is whether ztunnel has been given the namespace, and acked whether one has ever served it.
	offered, acked bool
	// captured is whether rules lead its traffic to ztunnel, and wasCaptured whether they ever did.
	captured, wasCaptured bool
	backend               netfilter.Backend
	// inherited is set while it has rules that were made with an earlier agent's settings, and may keep them.
	inherited bool
	// rules is nil unless the rules are known to be the right ones.
	rules *checkedRules
	// verifiedAt is when the namespace and the rules were last looked at afresh.
	verifiedAt time.Time
}

// checkedRules is the evidence that a sandbox's rules were right.
type checkedRules struct {
	config  ambient.Config
	hasIPv6 bool
	// fingerprint is the kernel's state from just before they were compared. It is nil if they then had to be
	// written, since a fingerprint taken afterwards could include someone else's change.
	fingerprint *dataplane.Fingerprint
}

type retiredSandbox struct {
	id dataplane.NamespaceID
	at time.Time
}

// refresh reads the namespace's addresses, keeps those that the pod is known by, and reports whether the
// sandbox is alive. An open descriptor keeps a dead namespace in being, but the primary CNI has taken its
// addresses away by then.
func (s *sandbox) refresh(known []netip.Addr) (alive bool) {
	live, err := s.netns.Addrs()
	if err != nil {
		return true // doubt takes no pod's proxy away
	}
	s.hasIPv6 = slices.ContainsFunc(live, netip.Addr.Is6)
	if addrs := among(slices.Concat(s.addrs, known), live); len(addrs) > 0 {
		s.addrs = addrs
		return true
	}
	return len(s.addrs) == 0 && (slices.ContainsFunc(live, netip.Addr.IsGlobalUnicast) || time.Since(s.addedAt) < settleTime)
}

// among returns, in order and once each, the addresses that are also in another list.
func among(addrs, others []netip.Addr) []netip.Addr {
	common := slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return !slices.Contains(others, a) })
	slices.SortFunc(common, netip.Addr.Compare)
	return slices.Compact(common)
}

// lookAtRules finds out whether anyone's rules capture the pod.
func (s *sandbox) lookAtRules() {
	// These are the settings that ask for the least, so that rules made from any others count.
	backend, captured, err := s.netns.Captured(dataplane.Ambient{Config: ambient.Config{BypassInbound: true}})
	s.backend, s.captured = backend, captured && err == nil
	s.wasCaptured = s.wasCaptured || s.captured
}

// findSandbox returns the pod's live sandbox according to a scan of /proc, or nil.
func (c *Controller) findSandbox(m *member, pod *podcache.Pod, index *procscan.Index) *sandbox {
	if index == nil {
		return nil
	}
	found, err := index.Open(pod.Pod)
	if err != nil {
		return nil
	}
	defer found.Close()
	netns, err := dataplane.Open(found.Path())
	if err != nil {
		return nil
	}
	s := &sandbox{netns: netns, verifiedAt: time.Now()}
	held := m.sandbox != nil && netns.ID() == m.sandbox.netns.ID()
	lingering := netns.ID() == m.retired.id && time.Since(m.retired.at) < settleTime
	if held || lingering || !s.refresh(slices.Concat(pod.Addrs, c.exemptAddrs(m.uid))) {
		netns.Close()
		return nil
	}
	s.lookAtRules()
	return s
}

// hasNoProcess tells of a pod that has ended before its status does: the kubelet reports a finished Job only
// once the runtime has taken its sandbox down.
func (c *Controller) hasNoProcess(pod *podcache.Pod) bool {
	index := c.scanner.IndexAfter(time.Now())
	if index == nil {
		return false
	}
	found, err := index.Open(pod.Pod)
	if err == nil {
		found.Close()
	}
	return errors.Is(err, procscan.ErrNone)
}

// scanAhead has the scan of /proc ready that trackSandbox will want for a new pod. The wait for a scan is long,
// and if the check had the pod's turn meanwhile, the pod's ADD would wait too.
func (c *Controller) scanAhead(ctx context.Context, m *member) {
	if m.takeTurn(ctx) != nil {
		return
	}
	hasSandbox := m.sandbox != nil
	m.endTurn()
	rec := c.roster.read(m)
	if hasSandbox || rec.deleted || rec.pod.Ended {
		return
	}
	if decision, err := c.judgeCached(ctx, rec.pod); err == nil && decision.Enrol {
		c.scanner.IndexAfter(rec.askedAt())
	}
}

// trackSandbox makes the member's sandbox the pod's live one. With verify, it does not take the one that it
// holds for granted: the runtime may have made another without calling the plugin.
func (c *Controller) trackSandbox(m *member, rec record, verify bool) {
	if m.sandbox != nil && !m.sandbox.refresh(rec.pod.Addrs) {
		c.dropSandbox(m)
	}
	held := m.sandbox
	if held != nil {
		statusAgrees := len(rec.pod.Addrs) == 0 || len(among(rec.pod.Addrs, held.addrs)) > 0
		if time.Since(held.addedAt) < settleTime || statusAgrees && !verify {
			return
		}
	}
	switch found := c.findSandbox(m, rec.pod, c.scanner.IndexAfter(rec.askedAt())); {
	case found == nil:
	case held != nil && len(among(rec.pod.Addrs, found.addrs)) == 0:
		found.netns.Close() // something that runs in the pod made it
	default:
		m.replaceSandbox(found)
	}
}

// replaceSandbox sends ztunnel no del, because the new namespace's add takes the old one's place.
func (m *member) replaceSandbox(s *sandbox) {
	if m.sandbox != nil {
		m.sandbox.netns.Close()
	}
	m.sandbox = s
}

// dropSandbox takes the pod from ztunnel and from the probe set. It leaves the rules, so that anything that
// still runs in the namespace is cut off, and does not skip the mesh.
func (c *Controller) dropSandbox(m *member) {
	m.replaceSandbox(nil)
	m.claimed = false
	c.ztunnel.Del(m.uid)
	_ = c.host.Remove(m.uid) // the host reports its own failures, and keeps trying
}

// offer has ztunnel serve the pod in its sandbox.
func (c *Controller) offer(m *member, pod *podcache.Pod) error {
	file, err := m.sandbox.netns.Dup()
	if err == nil {
		err = c.ztunnel.Add(workloadOf(pod), file)
	}
	m.sandbox.offered, m.claimed = err == nil, true
	return err
}

func workloadOf(pod *podcache.Pod) ztunnel.Workload {
	return ztunnel.Workload{UID: pod.Metadata.UID, Name: pod.Metadata.Name, Namespace: pod.Metadata.Namespace, ServiceAccount: pod.Spec.ServiceAccountName}
}

// exempt puts the sandbox's addresses in the probe set. It does so only when they change, so that a pod
// whose DEL was missed does not take an address back from the pod that has it now.
func (c *Controller) exempt(m *member) error {
	s := m.sandbox
	if s.exempt != nil && slices.Equal(s.exempt, s.addrs) {
		return nil
	}
	if err := c.host.Set(m.uid, s.addrs); err != nil {
		return err
	}
	s.exempt = s.addrs
	return nil
}

func (c *Controller) exemptAddrs(uid string) (addrs []netip.Addr) {
	for addr, owner := range c.host.Entries() {
		if owner == uid {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// isAlive keeps a dead sandbox out of a snapshot, where ztunnel could not bind, and so would never be ready.
func (c *Controller) isAlive(uid string) bool {
	m := c.roster.get(uid)
	if m == nil {
		return false
	}
	select {
	case m.turn <- struct{}{}:
		defer m.endTurn()
	default:
		return true // whoever has the turn is looking at the sandbox, and drops it if it is dead
	}
	if m.sandbox == nil || m.sandbox.refresh(nil) {
		return true
	}
	c.dropSandbox(m)
	c.checks.Add(uid)
	return false
}
