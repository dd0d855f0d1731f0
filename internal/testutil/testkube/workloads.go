package testkube

import (
	"context"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Workloads stands in for the controllers and the kubelet: it reports every DaemonSet and
// Deployment as rolled out, without making any pod.
type Workloads struct {
	held sync.Map
}

// Hold makes the workloads of this name report that their pod is not ready, until release is called.
func (w *Workloads) Hold(name string) (release func()) {
	w.held.Store(name, true)
	return func() { w.held.Delete(name) }
}

func (w *Workloads) ready(name string) int32 {
	if _, held := w.held.Load(name); held {
		return 0
	}
	return 1
}

// RunWorkloads writes workloads' statuses until the test ends.
func (s *Server) RunWorkloads(t testing.TB) *Workloads {
	w := &Workloads{}
	ctx, cancel := context.WithCancel(context.Background())
	var group sync.WaitGroup
	group.Go(func() {
		for ctx.Err() == nil {
			s.reportWorkloads(ctx, w)
			time.Sleep(50 * time.Millisecond)
		}
	})
	t.Cleanup(func() {
		cancel()
		group.Wait()
	})
	return w
}

// reportWorkloads leaves any error to the next round.
func (s *Server) reportWorkloads(ctx context.Context, w *Workloads) {
	apps := s.Client.AppsV1()
	if sets, err := apps.DaemonSets("").List(ctx, metav1.ListOptions{}); err == nil {
		for _, ds := range sets.Items {
			if ready := w.ready(ds.Name); ds.Status.ObservedGeneration != ds.Generation || ds.Status.NumberReady != ready {
				ds.Status = appsv1.DaemonSetStatus{ObservedGeneration: ds.Generation, DesiredNumberScheduled: 1, UpdatedNumberScheduled: 1, NumberReady: ready}
				_, _ = apps.DaemonSets(ds.Namespace).UpdateStatus(ctx, &ds, metav1.UpdateOptions{})
			}
		}
	}
	if deployments, err := apps.Deployments("").List(ctx, metav1.ListOptions{}); err == nil {
		for _, d := range deployments.Items {
			wanted := *d.Spec.Replicas
			if ready := wanted * w.ready(d.Name); d.Status.ObservedGeneration != d.Generation || d.Status.ReadyReplicas != ready {
				d.Status = appsv1.DeploymentStatus{ObservedGeneration: d.Generation, Replicas: wanted, UpdatedReplicas: wanted, ReadyReplicas: ready}
				_, _ = apps.Deployments(d.Namespace).UpdateStatus(ctx, &d, metav1.UpdateOptions{})
			}
		}
	}
}

// Eventually polls until done is true, and fails the test if two minutes are not enough.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
