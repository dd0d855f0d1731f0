//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// oneShotJob runs a mesh pod once on the pool "new". Its app makes one connection, prints who answered, and ends.
func oneShotJob(pod *corev1.Pod) *batchv1.Job {
	pod = testnode.NativeSidecar(pod)
	pod.Spec.RestartPolicy, pod.Spec.NodeSelector = corev1.RestartPolicyNever, map[string]string{"pool": "new"}
	pod.Spec.Containers[0].Args = []string{"dial", "tcp", testnode.IP4 + ":8080"}
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec: batchv1.JobSpec{
			BackoffLimit: new(int32(0)),
			Template:     corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Annotations: pod.Annotations}, Spec: pod.Spec},
		},
	}
}

func TestJobsWaitForANewNodesAgent(t *testing.T) {
	const (
		taintKey = "cni.istio.io/not-ready"
		// The agent's image has a name of its own, so that istio-validation's can be there before it.
		agentImage = "localhost/mesh-capture/install-cni:late"
		imageDelay = 15 * time.Second
	)
	n := newNode(t)
	giveAgentImage := func(node *testnode.Node) {
		node.Run(t, "ctr", "-n", "k8s.io", "images", "tag", "--force", testnode.CNIImage, agentImage)
	}
	taints := func() string {
		return n.Kubectl(t, "get", "nodes", "-o", "jsonpath={.items[*].spec.taints[*].key}")
	}
	n.LoadCNIImage(t)
	giveAgentImage(n)
	n.Install(t, "startupTaint.enabled=true", "image="+agentImage, "pullPolicy=Never")
	n.Create(t, testnode.PlainPod("resident"))

	// Without the taint, those with istio-validation fail and the others run uncaptured.
	var jobs []*batchv1.Job
	for i := range 2 {
		jobs = append(jobs, oneShotJob(testnode.MeshPod(fmt.Sprint("validated-", i))), oneShotJob(testnode.SidecarPod(fmt.Sprint("unvalidated-", i))))
	}
	for _, job := range jobs {
		if _, err := n.Client.BatchV1().Jobs(metav1.NamespaceDefault).Create(t.Context(), job, metav1.CreateOptions{}); err != nil {
			t.Fatal(err)
		}
	}

	second := n.Join(t, testnode.Registration{Labels: map[string]string{"pool": "new"}})
	late := time.After(imageDelay)
	second.LoadCNIImage(t)
	<-late
	if got := taints(); got != taintKey {
		t.Errorf("before the new node has an agent, the nodes' taints are %q", got)
	}
	giveAgentImage(second)
	// A change to the pod cuts short the kubelet's back-off.
	n.Kubectl(t, "annotate", "pods", "-n", testnode.Namespace, "-l", "k8s-app=istio-cni-node", "test/image=there")

	for _, job := range jobs {
		pods, err := n.Client.CoreV1().Pods(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{LabelSelector: batchv1.JobNameLabel + "=" + job.Name})
		if err != nil || len(pods.Items) != 1 {
			t.Fatalf("Job %s has %d pods: %v", job.Name, len(pods.Items), err)
		}
		pod := n.WaitFor(t, &pods.Items[0], "to end", func(pod *corev1.Pod) bool {
			return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		})
		if pod.Status.Phase == corev1.PodFailed {
			t.Errorf("Job %s failed", job.Name)
		} else if !second.StartedCaptured(t, pod) {
			t.Errorf("Job %s ran uncaptured", job.Name)
		}
	}

	t.Run("an uninstall frees a node whose agent cannot start", func(t *testing.T) {
		agent := second.Agent(t)
		second.RemoveCNIImage(t)
		second.Delete(t, agent)
		n.Kubectl(t, "taint", "node", second.Name, taintKey+":NoSchedule", "example.com/other:NoSchedule")
		n.Uninstall(t)
		if got := taints(); got != "example.com/other" {
			t.Errorf("the nodes' taints are %q", got)
		}
		left := n.Kubectl(t, "get", "-A", "-o", "name", "jobs,serviceaccounts,clusterroles,clusterrolebindings,validatingadmissionpolicies,mutatingadmissionpolicies")
		if strings.Contains(left, "istio-cni") {
			t.Errorf("objects are left:\n%s", left)
		}
	})
}
