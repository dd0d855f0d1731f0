package cluster

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"
)

// whyNotReady says what keeps an object from being ready, or returns "" if nothing does.
//
// It counts pods itself, and leaves to kstatus only the question of failure, because kstatus means
// something else by ready. It accepts a DaemonSet that fits no node, which would capture no pod, and a
// Job that is still running; it never accepts a paused Deployment, however healthy. TestReadiness lists
// every difference.
func whyNotReady(live *unstructured.Unstructured) string {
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
		return explainAs(live, whyDaemonSetNotReady)
	case isKind(live, deploymentKind):
		return explainAs(live, whyDeploymentNotReady)
	case isKind(live, statefulSetKind):
		return explainAs(live, whyStatefulSetNotReady)
	case isKind(live, jobKind):
		return explainAs(live, whyJobNotDone)
	case isKind(live, crdKind) && !hasCondition(live, "Established"):
		return "not established"
	}
	return ""
}

// explainAs converts an object to the type that explain takes, and calls it.
func explainAs[T any](live *unstructured.Unstructured, explain func(*T) string) string {
	typed := new(T)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, typed); err != nil {
		return err.Error()
	}
	return explain(typed)
}

func hasCondition(live *unstructured.Unstructured, name string) bool {
	conditions, _, _ := unstructured.NestedSlice(live.Object, "status", "conditions")
	return slices.ContainsFunc(conditions, func(c any) bool {
		condition, _ := c.(map[string]any)
		return condition["type"] == name && condition["status"] == "True"
	})
}

func whyRolloutIncomplete(updated, ready, wanted int32) string {
	if updated < wanted {
		return fmt.Sprintf("%d of %d pods updated", updated, wanted)
	}
	if ready < wanted {
		return fmt.Sprintf("%d of %d pods ready", ready, wanted)
	}
	return ""
}

func whyDaemonSetNotReady(ds *appsv1.DaemonSet) string {
	s := ds.Status
	if s.DesiredNumberScheduled == 0 {
		return "no node fits its node selector, affinity and tolerations"
	}
	why := whyRolloutIncomplete(s.UpdatedNumberScheduled, s.NumberReady, s.DesiredNumberScheduled)
	if ds.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType {
		if s.UpdatedNumberScheduled >= s.DesiredNumberScheduled {
			return ""
		}
		return why + "; its strategy is OnDelete, so delete the others"
	}
	return why
}

func whyDeploymentNotReady(d *appsv1.Deployment) string {
	s := d.Status
	if why := whyRolloutIncomplete(s.UpdatedReplicas, s.ReadyReplicas, ptr.Deref(d.Spec.Replicas, 1)); why != "" {
		return why
	}
	if s.Replicas > s.UpdatedReplicas { // the ready pods may be the old ones
		return fmt.Sprintf("old pods not yet replaced: %d", s.Replicas-s.UpdatedReplicas)
	}
	return ""
}

func whyStatefulSetNotReady(set *appsv1.StatefulSet) string {
	updated := set.Status.UpdatedReplicas
	if rolling := set.Spec.UpdateStrategy.RollingUpdate; rolling != nil {
		updated += ptr.Deref(rolling.Partition, 0)
	}
	return whyRolloutIncomplete(updated, set.Status.ReadyReplicas, ptr.Deref(set.Spec.Replicas, 1))
}

func whyJobNotDone(job *batchv1.Job) string {
	if wanted := ptr.Deref(job.Spec.Completions, 1); job.Status.Succeeded < wanted {
		return fmt.Sprintf("%d of %d pods succeeded", job.Status.Succeeded, wanted)
	}
	return ""
}
