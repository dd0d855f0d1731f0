package repair

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// The reasons of Events, besides those of sidecar.Warnings.
const (
	reasonRepaired     = "CaptureRepaired"
	reasonRepairFailed = "CaptureRepairFailed"
	reasonNotCaptured  = "PodNotCaptured"
	reasonIncurable    = "CaptureImpossible"
	reasonDelete       = "DeleteBrokenPod"
	reasonDeleteLimit  = "DeleteLimitReached"
	reasonLabel        = "LabelBrokenPod"
)

const (
	eventSource = "cni-repair"
	// eventQueue holds a few Events for each pod of a full node.
	eventQueue   = 1024
	eventRetry   = 15 * time.Second
	longestName  = 200
	longestEvent = 1024
)

type event struct {
	pod             agentapi.PodRef
	reason, message string
	// occasion tells two like events apart. It is empty for a lasting fact, which is then said once
	// even across the agent's restarts, since the Event's name is taken.
	occasion string
	at       time.Time
}

func (e event) name() string {
	sum := sha256.Sum256([]byte(e.pod.UID + e.reason + e.message + e.occasion))
	return fmt.Sprintf("%s.%x", strings.TrimRight(e.pod.Name[:min(len(e.pod.Name), longestName)], ".-"), sum[:8])
}

// recorder sends Events from a queue, so that a slow API server never delays a repair.
type recorder struct {
	client *kubeclient.Client
	node   string
	log    *slog.Logger
	queue  chan event
}

func (r *recorder) record(e event) {
	r.log.Warn(e.message, "pod", e.pod.String(), "event", e.reason)
	select {
	case r.queue <- e:
	default: // the log has it
	}
}

func (r *recorder) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-r.queue:
			r.deliver(ctx, e)
		}
	}
}

// deliver waits out an outage, but not a refusal.
func (r *recorder) deliver(ctx context.Context, e event) {
	for pause := time.Second; ; pause = min(2*pause, eventRetry) {
		err := r.client.Send(ctx, http.MethodPost, kubeclient.Path(kubeclient.Core, e.pod.Namespace, "events"), r.object(e))
		switch code := kubeclient.Code(err); {
		case err == nil, code == http.StatusConflict:
			return
		case code/100 == 4 && code != http.StatusTooManyRequests:
			r.log.Warn("an Event was refused; the agent needs to create events", "pod", e.pod.String(), "error", err)
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// object is a JSON object in a request.
type object map[string]any

func (r *recorder) object(e event) object {
	at := e.at.UTC().Format(time.RFC3339)
	return object{
		"metadata":       object{"name": e.name()},
		"involvedObject": object{"apiVersion": "v1", "kind": "Pod", "namespace": e.pod.Namespace, "name": e.pod.Name, "uid": e.pod.UID},
		"type":           "Warning", "reason": e.reason, "message": e.message[:min(len(e.message), longestEvent)],
		"source": object{"component": eventSource, "host": r.node},
		"count":  1, "firstTimestamp": at, "lastTimestamp": at,
	}
}
