package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/fluxcd/cli-utils/pkg/kstatus/status"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// failure is the error for a workload that Kubernetes has given up on, so that waiting is of no use.
type failure struct {
	workload *unstructured.Unstructured
	error
}

func (f *failure) Unwrap() error { return f.error }

// checkNotFailed returns a *failure if kstatus finds that an unready object has failed for good.
// component lists the objects that were applied together with it.
func (c *Client) checkNotFailed(ctx context.Context, live *unstructured.Unstructured, component []client.Object) error {
	result, err := status.Compute(live)
	if err != nil {
		return fmt.Errorf("read the status of %s: %w", refOf(live), err)
	}
	if result.Status != status.FailedStatus {
		return nil
	}
	switch {
	case isKind(live, jobKind):
		cause := fmt.Errorf("%s has failed: %s", refOf(live), whyNotReady(live))
		return &failure{live, remedy.Wrap(cause, "fix what stopped its pods, delete the Job, and install again")}
	case isKind(live, deploymentKind):
		if stale, err := c.changedSinceDeadline(ctx, live, component); stale || err != nil {
			return err
		}
		cause := fmt.Errorf("%s has passed its progress deadline: %s", refOf(live), whyNotReady(live))
		return &failure{live, remedy.Wrap(cause, "fix what holds up its pods or, if they are only slow, raise its progressDeadlineSeconds")}
	}
	// kstatus also fails a CRD whose names are taken, but the CRD that has them may be on its way out.
	return nil
}

// changedSinceDeadline reports whether the installer has changed any of a component's objects since a
// Deployment passed its progress deadline. Such a change may be the cure, and deserves a full wait.
//
// observedGeneration cannot tell. Kubernetes keeps the ProgressDeadlineExceeded condition until a pod
// makes progress: for a moment after a rollback, and for as long as pods take to pick up a corrected
// ConfigMap. Both of the times compared here come from the control plane's clocks, in whole seconds.
func (c *Client) changedSinceDeadline(ctx context.Context, live *unstructured.Unstructured, component []client.Object) (bool, error) {
	var deployment appsv1.Deployment
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, &deployment); err != nil {
		return false, fmt.Errorf("read the status of %s: %w", refOf(live), err)
	}
	var passed time.Time
	for _, condition := range deployment.Status.Conditions {
		if condition.Type == appsv1.DeploymentProgressing {
			passed = condition.LastUpdateTime.Time
		}
	}
	for _, o := range component {
		current, err := c.live(ctx, o)
		if err != nil {
			return false, err
		}
		if current != nil && writtenSince(current, passed) {
			return true, nil
		}
	}
	return false, nil
}

// writtenSince reports whether the installer changed an object at or after the given time. The API
// server records that in managedFields, and not for an apply that changes nothing.
func writtenSince(live *unstructured.Unstructured, since time.Time) bool {
	return slices.ContainsFunc(live.GetManagedFields(), func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager == FieldManager && entry.Time != nil && !entry.Time.Time.Before(since)
	})
}
