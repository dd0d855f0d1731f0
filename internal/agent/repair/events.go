package repair

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// The reasons of Events, besides those of sidecar.Warnings.
const (
	reasonRepaired     = "CaptureRepaired"
	reasonRepairFailed = "CaptureRepairFailed"
	reasonNotCaptured  = "PodNotCaptured"
	reasonImpossible   = "CaptureImpossible"
	reasonDelete       = "DeleteBrokenPod"
	reasonDeleteLimit  = "DeleteLimitReached"
	reasonLabel        = "LabelBrokenPod"
)

const (
	eventSource = "cni-repair"
	// eventQueueLength holds a few Events for each pod of a full node.
	eventQueueLength = 1024
	maxPodNameLength = 200
	maxMessageLength = 1024
)

// event is something to tell a pod's owner.
type event struct {
	reason, message string
	// lossSeenAt is set for an event about one loss of capture, and tells it from the like event about
	// another. It is zero for one that is sent once in the pod's life.
	lossSeenAt time.Time
}

// name is that of the Event object. The same event gets the same name from every agent of every release,
// so after a restart the API server refuses a repeat. client-go's recorder would name it by the time.
func (e event) name(pod agentapi.PodRef) string {
	identity := pod.UID + e.reason + e.message
	if !e.lossSeenAt.IsZero() {
		identity += e.lossSeenAt.String()
	}
	sum := sha256.Sum256([]byte(identity))
	return fmt.Sprintf("%s.%x", strings.TrimRight(truncate(pod.Name, maxPodNameLength), ".-"), sum[:8])
}

func truncate(text string, length int) string { return text[:min(len(text), length)] }

// sentEvents has the lossSeenAt of each event that was sent about one pod, by name. It may be nil.
type sentEvents map[string]time.Time

// add reports whether the event is new.
func (s *sentEvents) add(pod agentapi.PodRef, e event) bool {
	name := e.name(pod)
	if _, sent := (*s)[name]; sent {
		return false
	}
	if *s == nil {
		*s = sentEvents{}
	}
	(*s)[name] = e.lossSeenAt
	return true
}

// forgetLossesBefore drops the events that no plan can repeat, so a pod that keeps losing its rules costs no more memory.
func (s sentEvents) forgetLossesBefore(since time.Time) {
	maps.DeleteFunc(s, func(_ string, lossSeenAt time.Time) bool { return !lossSeenAt.IsZero() && lossSeenAt.Before(since) })
}

// eventSender logs each event at once, and creates its Event object from a queue.
type eventSender struct {
	client *kube.Client
	node   string
	log    *slog.Logger
	queue  chan *corev1.Event
}

func newEventSender(client *kube.Client, node string, log *slog.Logger) *eventSender {
	return &eventSender{client: client, node: node, log: log, queue: make(chan *corev1.Event, eventQueueLength)}
}

// send never waits.
func (s *eventSender) send(pod agentapi.PodRef, e event) {
	s.log.Warn(e.message, "pod", pod.String(), "event", e.reason)
	now := metav1.Now()
	object := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: pod.Namespace, Name: e.name(pod)},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)},
		Type:           corev1.EventTypeWarning,
		Reason:         e.reason,
		Message:        truncate(e.message, maxMessageLength),
		Source:         corev1.EventSource{Component: eventSource, Host: s.node},
		Count:          1,
		FirstTimestamp: now,
		LastTimestamp:  now,
	}
	select {
	case s.queue <- object:
	default: // the queue is full, and the log has the event
	}
}

func (s *eventSender) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case object := <-s.queue:
			s.create(ctx, object)
		}
	}
}

// create waits out an outage, but not a refusal.
func (s *eventSender) create(ctx context.Context, object *corev1.Event) {
	refused := func(err error) bool {
		code := kube.StatusCode(err)
		return code/100 == 4 && code != http.StatusTooManyRequests
	}
	err := kube.Retry(ctx, func() error {
		return s.client.Create(ctx, kube.Target{Resource: kube.Events, Namespace: object.Namespace}, object)
	}, func(err error) bool { return !refused(err) })
	alreadySent := kube.StatusCode(err) == http.StatusConflict
	if refused(err) && !alreadySent {
		s.log.Warn("an Event was refused; the agent needs to create events", "pod", object.Namespace+"/"+object.InvolvedObject.Name, "error", err)
	}
}
