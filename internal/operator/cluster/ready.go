package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
)

// Pending is the error of a step that would have waited, under Options.NoWait.
type Pending string

func (p Pending) Error() string { return string(p) }

// IsPending reports whether err is, or wraps, a Pending.
func IsPending(err error) bool {
	_, ok := errors.AsType[Pending](err)
	return ok
}

var errTimeout = errors.New("gave up waiting")

func timedOut(err error) bool { return errors.Is(err, errTimeout) }

// await calls check until it returns nothing to wait for. An error from check counts as something
// to wait for, since an API server may restart during a long rollout.
func await(ctx context.Context, component api.ComponentName, options Options, check func() (string, error)) error {
	deadline := time.Now().Add(options.Timeout)
	for pause := 100 * time.Millisecond; ; pause = min(2*time.Second, pause*5/4) {
		waiting, err := check()
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			waiting = err.Error()
		case waiting == "":
			return nil
		}
		if options.NoWait {
			return Pending(waiting)
		}
		if !time.Now().Before(deadline) {
			return fmt.Errorf("%w: %s", errTimeout, waiting)
		}
		options.report(component, Working, "%s", waiting)
		select {
		case <-ctx.Done():
		case <-time.After(min(pause, time.Until(deadline))):
		}
	}
}

var awaitedKinds = []schema.GroupVersionKind{daemonSetKind, deploymentKind, statefulSetKind, jobKind, crdKind, namespaceKind}

func awaited(o client.Object) bool {
	return slices.ContainsFunc(awaitedKinds, func(kind schema.GroupVersionKind) bool { return isKind(o, kind) })
}

// awaitReady waits for the objects that have a readiness. On a timeout it says what holds up each pod.
func (c *Client) awaitReady(ctx context.Context, component api.ComponentName, objects []client.Object, options Options) error {
	left := slices.DeleteFunc(slices.Clone(objects), func(o client.Object) bool { return !awaited(o) })
	var unready []*unstructured.Unstructured
	err := await(ctx, component, options, func() (string, error) {
		var lines []string
		var still []client.Object
		unready = nil
		for _, o := range left {
			live, err := c.live(ctx, o)
			if err != nil {
				return "", err
			}
			if lack := lacks(live); lack != "" {
				lines, still = append(lines, fmt.Sprintf("%s: %s", refOf(o), lack)), append(still, o)
				if live != nil {
					unready = append(unready, live)
				}
			}
		}
		left = still
		return strings.Join(lines, "; "), nil
	})
	if timedOut(err) {
		return withReasons(err, c.reasons(ctx, unready...))
	}
	return err
}

// lacks says what keeps an object from being ready, or "" if nothing does.
func lacks(live *unstructured.Unstructured) string {
	if live == nil {
		return "missing"
	}
	if live.GetDeletionTimestamp() != nil {
		return "being deleted"
	}
	observed, _, _ := unstructured.NestedInt64(live.Object, "status", "observedGeneration")
	if observed < live.GetGeneration() && (isKind(live, daemonSetKind) || isKind(live, deploymentKind) || isKind(live, statefulSetKind)) {
		return "Kubernetes has not yet seen the change"
	}
	switch {
	case isKind(live, daemonSetKind):
		return judge(live, daemonSetLacks)
	case isKind(live, deploymentKind):
		return judge(live, deploymentLacks)
	case isKind(live, statefulSetKind):
		return judge(live, statefulSetLacks)
	case isKind(live, jobKind):
		return judge(live, jobLacks)
	case isKind(live, crdKind) && !hasCondition(live, "Established"):
		return "not established"
	}
	return ""
}

func judge[T any](live *unstructured.Unstructured, lacks func(*T) string) string {
	typed := new(T)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, typed); err != nil {
		return err.Error()
	}
	return lacks(typed)
}

func hasCondition(live *unstructured.Unstructured, name string) bool {
	conditions, _, _ := unstructured.NestedSlice(live.Object, "status", "conditions")
	return slices.ContainsFunc(conditions, func(c any) bool {
		condition, _ := c.(map[string]any)
		return condition["type"] == name && condition["status"] == "True"
	})
}

func rollout(updated, ready, wanted int32) string {
	if updated < wanted {
		return fmt.Sprintf("%d of %d pods updated", updated, wanted)
	}
	if ready < wanted {
		return fmt.Sprintf("%d of %d pods ready", ready, wanted)
	}
	return ""
}

func daemonSetLacks(ds *appsv1.DaemonSet) string {
	s := ds.Status
	if s.DesiredNumberScheduled == 0 {
		return "no node fits its node selector, affinity and tolerations"
	}
	lack := rollout(s.UpdatedNumberScheduled, s.NumberReady, s.DesiredNumberScheduled)
	if ds.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType {
		if s.UpdatedNumberScheduled >= s.DesiredNumberScheduled {
			return ""
		}
		return lack + "; its strategy is OnDelete, so delete the others"
	}
	return lack
}

func deploymentLacks(d *appsv1.Deployment) string {
	s := d.Status
	if lack := rollout(s.UpdatedReplicas, s.ReadyReplicas, ptr.Deref(d.Spec.Replicas, 1)); lack != "" {
		return lack
	}
	if s.Replicas > s.UpdatedReplicas { // the ready pods may be the old ones
		return fmt.Sprintf("old pods not yet replaced: %d", s.Replicas-s.UpdatedReplicas)
	}
	return ""
}

func statefulSetLacks(set *appsv1.StatefulSet) string {
	updated := set.Status.UpdatedReplicas
	if rolling := set.Spec.UpdateStrategy.RollingUpdate; rolling != nil {
		updated += ptr.Deref(rolling.Partition, 0)
	}
	return rollout(updated, set.Status.ReadyReplicas, ptr.Deref(set.Spec.Replicas, 1))
}

func jobLacks(job *batchv1.Job) string {
	if wanted := ptr.Deref(job.Spec.Completions, 1); job.Status.Succeeded < wanted {
		return fmt.Sprintf("%d of %d pods succeeded", job.Status.Succeeded, wanted)
	}
	return ""
}
