//go:build soak

package soak

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
)

// A flush does harm until the agent notices it: probes of ambient pods fail, or a pod's traffic escapes. That
// harm is counted apart, and the time that it lasts is held to these limits. Time without an agent is not
// held against it, and is reported too.
const (
	// nodeRestoreLimit is what docs/how-ambient-works.md promises.
	nodeRestoreLimit = 5 * time.Second
	// podCheckInterval is how often the agent looks at each ambient pod. Repair is given the same for sidecars.
	podCheckInterval = 10 * time.Second
	podRestoreLimit  = podCheckInterval + 5*time.Second
	// lookLimit is how long one look at whether the rules are back may hold up the next.
	lookLimit = time.Second
)

// flushNode removes the node's rules or empties its sets, and waits until probes are exempt again.
func (s *soak) flushNode(t *testing.T, r turn) {
	before := s.readProbes(t)
	end := s.nodeFlushed.begin()
	if r.number%3 == 1 && len(s.IPSets(t)) > 0 {
		s.FlushIPSets(t)
		s.count(faultsSection, "flushes of the node's ipsets", 1)
	} else {
		s.ReloadFirewall(t)
		s.count(faultsSection, "flushes of the node's firewall", 1)
	}
	s.awaitRestore(t, nodeRules, nodeRestoreLimit, func() bool {
		for _, pod := range withoutSidecars(s.residents.captured) {
			for family := range probeSources {
				if !s.isProbeExempt(pod, family) {
					return false
				}
			}
		}
		return true
	})
	after := s.readProbesOnceSettled(t)
	end()
	for _, pod := range s.residents.probed() {
		// The probes of a pod outside the mesh need no rule, so a flush is no excuse for them.
		if !s.residents.isOutside(pod) {
			pod.failedInFlushes += after[pod.Name].failed - before[pod.Name].failed
		}
	}
}

// flushPod removes a running mesh pod's rules, and waits until its connections are redirected again.
func (s *soak) flushPod(t *testing.T, r turn) {
	pod := s.residents.captured[r.number%len(s.residents.captured)]
	defer pod.flushed.begin()()
	s.FlushRulesOf(t, pod.pid)
	s.count(faultsSection, "flushes of a pod's rules", 1)
	s.awaitRestore(t, podRules, podRestoreLimit, pod.isRedirected)
	pod.lastRestore.Store(&restore{time.Now(), openInConntrack(t, pod)})
}

// A restore is the end of a flush of a pod's rules. It helps to tell why a later connection escaped.
//
// With no rules the kernel stops tracking the pod's connections, so the entry of one that ends meanwhile stays
// open. A later connection from the same port takes that entry over, and never meets the nat table.
type restore struct {
	at time.Time
	// openPorts are the source ports of the entries that were open then.
	openPorts []uint16
}

func (r *restore) explain(began time.Time, from netip.AddrPort) string {
	if r == nil {
		return "before any flush"
	}
	return fmt.Sprintf("%v after the last flush was undone; its port had an open conntrack entry then: %v",
		began.Sub(r.at).Round(time.Millisecond), slices.Contains(r.openPorts, from.Port()))
}

func openInConntrack(t *testing.T, pod *resident) (ports []uint16) {
	err := ns.WithNetNSPath(pod.netns, func(ns.NetNS) error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_ALL)
		for _, flow := range flows {
			if tcp, ok := flow.ProtoInfo.(*netlink.ProtoInfoTCP); ok && tcp.State < nl.TCP_CONNTRACK_TIME_WAIT {
				ports = append(ports, flow.Forward.SrcPort)
			}
		}
		return err
	})
	if err != nil {
		t.Logf("cannot list the conntrack entries of pod %s: %v", pod.Name, err)
	}
	return ports
}

// What a flush removes.
const (
	nodeRules = "the node's probe rules"
	podRules  = "a pod's rules"
)

// An outage is the time from a flush until its harm ended.
type outage struct{ total, withAgent time.Duration }

// awaitRestore records an outage, unless the agent was quicker than the first look.
func (s *soak) awaitRestore(t *testing.T, what string, limit time.Duration, look func() bool) {
	// A connection that is open while the rules change can hang until its timeout, which says nothing of when they came back.
	restored := func() bool {
		answer := make(chan bool, 1)
		go func() { answer <- look() }()
		select {
		case back := <-answer:
			return back
		case <-time.After(lookLimit):
			s.count(flushesSection, "looks at "+what+" that hung", 1)
			return false
		}
	}
	flushed := time.Now()
	if restored() {
		return
	}
	for !restored() {
		if time.Since(flushed) > 3*time.Minute {
			t.Fatalf("%s have not been restored after %v", what, time.Since(flushed))
		}
		time.Sleep(50 * time.Millisecond)
	}
	now := time.Now()
	o := outage{total: now.Sub(flushed), withAgent: now.Sub(flushed) - s.agentAway.during(flushed, now)}
	s.addOutage(what, o)
	if o.withAgent > limit {
		s.broke(restoredLate, "%s after %v, at %s; the limit is %v", what, o.withAgent.Round(time.Millisecond), now.Format(time.StampMilli), limit)
	}
}
