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
	// maxEventsPerReason limits the Events that are sent once in a pod's life. Their text quotes the pod,
	// so a pod that is edited again and again would otherwise have new ones without end.
	maxEventsPerReason = 10
	maxPodNameLength   = 200
	maxMessageLength   = 1024
)

// event is something to tell a pod's owner.
type event struct {
	reason, message string
	// lossSeenAt is set for an event about one loss of capture, and tells it from the like event about
	// another. It is zero for one that is sent once in the pod's life.
	lossSeenAt time.Time
	// advice marks one of sidecar.Warnings. Those wait for the pod's repair, and for every other event.
	advice bool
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

// sentEvents has the events that were sent about one pod, by name and without their messages. It may be nil.
type sentEvents map[string]event

// add reports whether the event is to be sent: it is new, and the pod has not had its share.
func (s *sentEvents) add(pod agentapi.PodRef, e event) bool {
	name := e.name(pod)
	if _, sent := (*s)[name]; sent || e.lossSeenAt.IsZero() && s.countLifelong(e.reason) >= maxEventsPerReason {
		return false
	}
	if *s == nil {
		*s = sentEvents{}
	}
	e.message = ""
	(*s)[name] = e
	return true
}

// countLifelong counts the events of one reason that are sent once in the pod's life.
func (s sentEvents) countLifelong(reason string) (count int) {
	for _, e := range s {
		if e.reason == reason && e.lossSeenAt.IsZero() {
			count++
		}
	}
	return count
}

// forgetLossesBefore drops the events that no plan can repeat, so a pod that keeps losing its rules costs no more memory.
func (s sentEvents) forgetLossesBefore(since time.Time) {
	maps.DeleteFunc(s, func(_ string, e event) bool { return !e.lossSeenAt.IsZero() && e.lossSeenAt.Before(since) })
}

// eventSender logs each event at once, and creates its Event object from a queue. Advice has a queue of
// its own, so that no amount of it delays or crowds out the news that a pod is not captured.
type eventSender struct {
	client         *kube.Client
	node           string
	log            *slog.Logger
	urgent, advice chan *corev1.Event
}

func newEventSender(client *kube.Client, node string, log *slog.Logger) *eventSender {
	return &eventSender{
		client: client, node: node, log: log,
		urgent: make(chan *corev1.Event, eventQueueLength), advice: make(chan *corev1.Event, eventQueueLength),
	}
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
	queue := s.urgent
	if e.advice {
		queue = s.advice
	}
	select {
	case queue <- object:
	default: // the queue is full, and the log has the event
	}
}

func (s *eventSender) run(ctx context.Context) {
	for object := s.next(ctx); object != nil; object = s.next(ctx) {
		s.create(ctx, object)
	}
}

// next waits for an Event to create, and returns nil once ctx has ended.
func (s *eventSender) next(ctx context.Context) *corev1.Event {
	if ctx.Err() != nil {
		return nil
	}
	if len(s.urgent) > 0 {
		return <-s.urgent
	}
	select {
	case <-ctx.Done():
		return nil
	case object := <-s.urgent:
		return object
	case object := <-s.advice:
		return object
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
