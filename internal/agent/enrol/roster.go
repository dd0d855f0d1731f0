package enrol

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/podevents"
	"github.com/mesh-capture/istio-cni/internal/agent/podgauge"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// member is one of the node's pods. Every pod is one, since a label can make it an ambient pod at any time.
type member struct {
	uid string

	// turn is held by whoever changes the node for this pod: its check, its ADD or its DEL. It guards the
	// fields below it, and is a channel so that an ADD can give up waiting.
	turn chan struct{}
	// sandbox is nil while none is known.
	sandbox *sandbox
	// claimed is whether the pod has been offered to ztunnel, by this agent or by an earlier one. If so, and
	// it is no longer selected, it must be released.
	claimed bool
	// wasOutside is whether a check has found the pod not selected, so that it may have started without rules.
	wasOutside bool
	// adds is the number of ADDs that are waiting for ztunnel.
	adds int
	// retired is the last sandbox that the runtime took down, whose processes may linger for a moment.
	retired retiredSandbox
	trouble trouble
	sent    podevents.Sent

	// record is guarded by the roster's mutex, so that watches and queries never wait for a turn.
	record record
}

// record is what is known and wanted of a pod, apart from the node's side of it.
type record struct {
	pod *podcache.Pod
	// listed is false for a pod that only an ADD has named so far. deleted is set once its object is gone.
	listed, deleted bool
	// changedAt is when the pod last changed, and verifyAt is when the interval last came round.
	changedAt, verifyAt time.Time

	// wish is what the last check wanted of the annotation, and annotateErr is why that has not been done.
	wish        wish
	annotateErr error
	// withdrawnAt is when the API server confirmed that a leaving pod is no longer selected or annotated.
	withdrawnAt time.Time

	// status is what the last check found. Its State is empty for a pod that is no concern of ambient mode's.
	status  agentapi.AmbientPod
	checked bool
}

// askedAt is when a check of the pod was last called for.
func (rec record) askedAt() time.Time {
	if rec.verifyAt.After(rec.changedAt) {
		return rec.verifyAt
	}
	return rec.changedAt
}

func (m *member) takeTurn(ctx context.Context) error {
	select {
	case m.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m *member) endTurn() { <-m.turn }

// watchEvent is how the watch changed a pod. It is a metric label.
type watchEvent string

const (
	podAdded   watchEvent = "add"
	podUpdated watchEvent = "update"
	podDeleted watchEvent = "delete"
)

// roster holds the members by UID, so that a pod is never taken for an earlier one of the same name.
type roster struct {
	// publish gets the number of pods in each state, once every pod has been checked.
	publish func(map[agentapi.AmbientState]int, podgauge.Excluding)

	mu       sync.Mutex
	members  map[string]*member
	complete bool
}

// memberFor needs the lock held.
func (r *roster) memberFor(pod *podcache.Pod) *member {
	uid := pod.Metadata.UID
	if r.members[uid] == nil {
		r.members[uid] = &member{uid: uid, turn: make(chan struct{}, 1), record: record{pod: pod, changedAt: time.Now()}}
	}
	return r.members[uid]
}

// admit returns the member for a pod that an ADD names, which the watch may not have delivered yet.
func (r *roster) admit(pod *podcache.Pod) *member {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.memberFor(pod)
	m.record.withdrawnAt = time.Time{}
	return m
}

func (r *roster) update(pod *podcache.Pod) watchEvent {
	r.mu.Lock()
	defer r.mu.Unlock()
	m, event := r.memberFor(pod), podUpdated
	if !m.record.listed {
		event = podAdded
	}
	m.record.pod, m.record.listed, m.record.deleted, m.record.changedAt = pod, true, false, time.Now()
	return event
}

func (r *roster) markDeleted(uid string) {
	if m := r.get(uid); m != nil {
		r.edit(m, func(rec *record) { rec.deleted = true })
	}
}

// forget drops a member, unless the watch has told of its pod since the record was read.
func (r *roster) forget(m *member, seen record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.members[m.uid] == m && m.record.changedAt.Equal(seen.changedAt) {
		delete(r.members, m.uid)
		r.publishStates()
	}
}

func (r *roster) get(uid string) *member {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.members[uid]
}

// isListed reports whether the watch has delivered the pod.
func (r *roster) isListed(uid string) bool {
	m := r.get(uid)
	return m != nil && r.read(m).listed
}

func (r *roster) read(m *member) record {
	r.mu.Lock()
	defer r.mu.Unlock()
	return m.record
}

func (r *roster) edit(m *member, change func(*record)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := m.record
	change(&m.record)
	sameLevels := slices.Equal(before.status.Config.Exclusions.Levels(), m.record.status.Config.Exclusions.Levels())
	if before.checked != m.record.checked || before.status.State != m.record.status.State || !sameLevels {
		r.publishStates()
	}
}

func (r *roster) all() []*member {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.members))
}

// where returns the UIDs of the members whose records pass a test.
func (r *roster) where(test func(*record) bool) (uids []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid, m := range r.members {
		if test(&m.record) {
			uids = append(uids, uid)
		}
	}
	return uids
}

func (r *roster) inNamespace(name string) []string {
	now := time.Now()
	return r.where(func(rec *record) bool {
		if rec.pod.Metadata.Namespace != name {
			return false
		}
		rec.changedAt = now
		return true
	})
}

func (r *roster) ambientUIDs() []string {
	return r.where(func(rec *record) bool { return rec.status.State != "" })
}

// askToVerify has the next check of each ambient pod look at its namespace and rules, and returns their UIDs.
func (r *roster) askToVerify() []string {
	now := time.Now()
	return r.where(func(rec *record) bool {
		rec.verifyAt = now
		return rec.status.State != "" || !rec.listed || !rec.checked
	})
}

// named finds the pod that the runtime means. A static pod's UID there is not its object's.
func (r *roster) named(ref agentapi.PodRef) []string {
	return r.where(func(rec *record) bool {
		return rec.pod.Metadata.Name == ref.Name && rec.pod.Metadata.Namespace == ref.Namespace && rec.pod.Is(ref.UID)
	})
}

// othersHave reports whether the status of a running pod other than uid has one of the addresses.
func (r *roster) othersHave(addrs []netip.Addr, uid string) bool {
	return len(addrs) > 0 && len(r.where(func(rec *record) bool {
		return rec.pod.Metadata.UID != uid && !rec.pod.Finished && !rec.deleted && len(among(rec.pod.Addrs, addrs)) > 0
	})) > 0
}

// markSurveyed lets a node with no pods publish its zeros.
func (r *roster) markSurveyed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.members) == 0 {
		r.publishStates()
	}
}

// publishStates needs the lock held.
func (r *roster) publishStates() {
	counts, allChecked := map[agentapi.AmbientState]int{}, true
	excluding := podgauge.Excluding{}
	for _, m := range r.members {
		counts[m.record.status.State]++
		excluding.Count(m.record.status.Config.Exclusions.Levels())
		allChecked = allChecked && m.record.checked
	}
	if r.complete = r.complete || allChecked; r.complete {
		r.publish(counts, excluding)
	}
}
