package cluster

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/fluxcd/cli-utils/pkg/kstatus/status"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Each case also states kstatus's verdict, to show where it cannot stand in for ours.
func TestReadiness(t *testing.T) {
	const (
		current, inProgress, failed = status.CurrentStatus, status.InProgressStatus, status.FailedStatus

		threeNodes = "observedGeneration: 2, desiredNumberScheduled: 3, currentNumberScheduled: 3, "
		onePodUp   = "observedGeneration: 2, replicas: 1, updatedReplicas: 1, readyReplicas: 1, "
		available  = `{type: Available, status: "True"}`
		crd        = "CustomResourceDefinition"
	)
	for _, tc := range []struct {
		name, kind, spec, status string
		want                     string
		kstatus                  status.Status
	}{
		{"a status from before the change", "DaemonSet", "", "observedGeneration: 1, desiredNumberScheduled: 1, updatedNumberScheduled: 1, numberReady: 1",
			"Kubernetes has not yet seen the change", inProgress},
		{"a failure from before the change", "Deployment", "", `observedGeneration: 1, conditions: [{type: Progressing, status: "False", reason: ProgressDeadlineExceeded}]`,
			"Kubernetes has not yet seen the change", inProgress},
		{"old agents", "DaemonSet", "", threeNodes + "updatedNumberScheduled: 1, numberReady: 3", "1 of 3 pods updated", inProgress},
		{"an unready agent", "DaemonSet", "", threeNodes + "updatedNumberScheduled: 3, numberReady: 2", "2 of 3 pods ready", inProgress},
		{"ready agents", "DaemonSet", "", threeNodes + "updatedNumberScheduled: 3, numberReady: 3, numberAvailable: 3", "", current},
		{"old agents under OnDelete", "DaemonSet", "updateStrategy: {type: OnDelete}", threeNodes + "updatedNumberScheduled: 1",
			"1 of 3 pods updated; its strategy is OnDelete, so delete the others", inProgress},
		{"the ready pod is the old one", "Deployment", "", "observedGeneration: 2, replicas: 2, updatedReplicas: 1, readyReplicas: 1", "old pods not yet replaced: 1", inProgress},
		{"no replicas", "Deployment", "replicas: 0", "observedGeneration: 2, conditions: [" + available + "]", "", current},
		{"a partition", "StatefulSet", "replicas: 3, updateStrategy: {rollingUpdate: {partition: 2}}", "observedGeneration: 2, replicas: 3, updatedReplicas: 1, readyReplicas: 3", "", current},
		{"a new CRD", crd, "", `conditions: [{type: Established, status: "False", reason: Installing}]`, "not established", inProgress},

		// kstatus would accept these too early.
		{"no node fits", "DaemonSet", "", "observedGeneration: 2, desiredNumberScheduled: 0", "no node fits its node selector, affinity and tolerations", current},
		{"a running Job", "Job", "", `active: 1, startTime: "2020-01-01T00:00:00Z"`, "0 of 1 pods succeeded", current},
		{"no pod under OnDelete", "StatefulSet", "updateStrategy: {type: OnDelete}", "observedGeneration: 2", "0 of 1 pods updated", current},

		// kstatus would refuse these, though they work.
		{"a paused Deployment", "Deployment", "paused: true, progressDeadlineSeconds: 600",
			onePodUp + "availableReplicas: 1, conditions: [" + available + ", {type: Progressing, status: Unknown, reason: DeploymentPaused}]", "", inProgress},
		{"pods within minReadySeconds", "Deployment", "minReadySeconds: 600", onePodUp, "", inProgress},
		{"spare pods after scaling down", "Deployment", "", "observedGeneration: 2, replicas: 2, updatedReplicas: 2, readyReplicas: 2, availableReplicas: 2", "", inProgress},
		{"new agents under OnDelete, ready or not", "DaemonSet", "updateStrategy: {type: OnDelete}", threeNodes + "updatedNumberScheduled: 3", "", inProgress},
		{"an established CRD whose new short name is taken", crd, "", `conditions: [{type: NamesAccepted, status: "False"}, {type: Established, status: "True"}]`, "", failed},
		{"a claim that waits for its first pod", "PersistentVolumeClaim", "", "phase: Pending", "", inProgress},
	} {
		t.Run(tc.name, func(t *testing.T) {
			apiVersion := cmp.Or(map[string]string{"Job": "batch/v1", crd: "apiextensions.k8s.io/v1", "PersistentVolumeClaim": "v1"}[tc.kind], "apps/v1")
			text := fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {generation: 2}, spec: {%s}, status: {%s}}", apiVersion, tc.kind, tc.spec, tc.status)
			live := &unstructured.Unstructured{}
			if err := yaml.Unmarshal([]byte(text), &live.Object); err != nil {
				t.Fatal(err)
			}
			if got := whyNotReady(live); got != tc.want {
				t.Errorf("got %q, want %q", got, tc.want)
			}
			if got, err := status.Compute(live); err != nil || got.Status != tc.kstatus {
				t.Errorf("kstatus says %+v, %v; want %s", got, err, tc.kstatus)
			}
		})
	}
}
