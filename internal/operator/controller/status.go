package controller

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/cluster"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// The reasons of Events.
const (
	reasonHealthy      = "Healthy"
	reasonApplied      = "Applied"
	reasonRestored     = "Restored"
	reasonPruned       = "Pruned"
	reasonInvalid      = "Invalid"
	reasonRenderFailed = "RenderFailed"
	reasonApplyFailed  = "ApplyFailed"
	reasonRemoveFailed = "RemoveFailed"
	reasonUnreachable  = "DiscoveryFailed"
	reasonAgentsLeft   = "AgentsDidNotStop"
)

func stateOf(err error) api.State {
	switch {
	case err == nil:
		return api.StateHealthy
	case cluster.IsPending(err):
		return api.StateReconciling
	}
	return api.StateError
}

func summarize(result cluster.Result, notes []string) api.Status {
	status := api.Status{Status: stateOf(result.Rest), Message: strings.Join(notes, "\n")}
	if err := result.Err(); err != nil {
		status.Message = err.Error()
	}
	for name, err := range result.Components {
		component := api.ComponentStatus{Status: stateOf(err)}
		if name == api.CNI {
			component.Version = version.Version
		}
		if component.Status == api.StateError {
			component.Error = err.Error()
		}
		if component.Status == api.StateError || status.Status == api.StateHealthy {
			status.Status = component.Status
		}
		if status.ComponentStatus == nil {
			status.ComponentStatus = map[api.ComponentName]api.ComponentStatus{}
		}
		status.ComponentStatus[name] = component
	}
	return status
}

func statusOf(resource *unstructured.Unstructured) api.Status {
	var status api.Status
	text, _ := json.Marshal(resource.Object["status"])
	_ = json.Unmarshal(text, &status) // a status that cannot be read is replaced
	return status
}

// setStatus writes a status that differs from the present one, with an Event if reason is set.
func (r *reconciler) setStatus(ctx context.Context, resource *unstructured.Unstructured, status api.Status, reason string) error {
	status.Message, status.ObservedGeneration = clip(status.Message, 16<<10), resource.GetGeneration()
	if reflect.DeepEqual(statusOf(resource), status) {
		return nil
	}
	if reason == reasonHealthy {
		r.event(resource, corev1.EventTypeNormal, reason, "Every enabled component is ready.")
	} else if reason != "" {
		r.event(resource, corev1.EventTypeWarning, reason, status.Message)
	}
	patch, err := json.Marshal([]map[string]any{{"op": "add", "path": "/status", "value": status}})
	if err != nil {
		return err
	}
	// The answer goes into a copy: it may hold a newer spec than the one that this pass works on.
	if err := r.status.Patch(ctx, resource.DeepCopy(), client.RawPatch(types.JSONPatchType, patch)); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("write the status: %w", err)
	}
	resource.Object["status"], err = runtime.DefaultUnstructuredConverter.ToUnstructured(&status)
	return err
}

func (r *reconciler) event(resource *unstructured.Unstructured, kind, reason, note string) {
	log := r.log.Info
	if kind == corev1.EventTypeWarning {
		log = r.log.Warn
	}
	log(note, "resource", client.ObjectKeyFromObject(resource).String(), "reason", reason)
	r.events.Eventf(resource, nil, kind, reason, "Reconcile", "%s", clip(note, 1000)) // the server refuses more than 1 KiB
}

// record counts and announces what an apply did.
func (r *reconciler) record(resource *unstructured.Unstructured, changes []cluster.Change, restoring bool) {
	createdObjects.Add(float64(cluster.Count(changes, cluster.Create)))
	updatedObjects.Add(float64(cluster.Count(changes, cluster.Update, cluster.Adopt)))
	prunedObjects.Add(float64(cluster.Count(changes, cluster.Prune)))
	r.announce(resource, changes, restoring)
}

func (r *reconciler) announce(resource *unstructured.Unstructured, changes []cluster.Change, restoring bool) {
	byReason := map[string][]string{}
	for _, change := range changes {
		reason := reasonApplied
		switch {
		case change.Action == cluster.Unchanged || change.Action == cluster.Keep:
			continue
		case change.Action == cluster.Prune:
			reason = reasonPruned
		case restoring:
			reason = reasonRestored
		}
		byReason[reason] = append(byReason[reason], change.Object.String())
	}
	for reason, objects := range byReason {
		r.event(resource, corev1.EventTypeNormal, reason, reason+" "+strings.Join(objects, ", "))
	}
}

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}
