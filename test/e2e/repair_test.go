//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// repairEvent waits for an Event on the pod.
func repairEvent(t *testing.T, n *testnode.Node, pod *corev1.Pod, reason string) {
	t.Helper()
	testnode.Eventually(t, "an Event "+reason+" on "+pod.Name, func() error {
		events, err := n.Client.CoreV1().Events(pod.Namespace).List(t.Context(), metav1.ListOptions{
			FieldSelector: "type=Warning,source=cni-repair,reason=" + reason + ",involvedObject.uid=" + string(pod.UID),
		})
		if err == nil && len(events.Items) != 1 {
			return fmt.Errorf("there are %d", len(events.Items))
		}
		return err
	})
}

func repairMetric(t *testing.T, n *testnode.Node, series string, want float64) {
	t.Helper()
	testnode.Eventually(t, series, func() error {
		if got, ok := n.Metrics(t)[series]; !ok || got != want {
			return fmt.Errorf("it is %v, want %v", got, want)
		}
		return nil
	})
}

func repairPodOf(t *testing.T, n *testnode.Node, selector string) (pod *corev1.Pod) {
	t.Helper()
	testnode.Eventually(t, "one pod with "+selector, func() error {
		pods, err := n.Client.CoreV1().Pods(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{LabelSelector: selector})
		if err != nil || len(pods.Items) != 1 {
			return fmt.Errorf("there are %d (%w)", len(pods.Items), err)
		}
		pod = &pods.Items[0]
		return nil
	})
	return pod
}

// quickToFail is a mesh pod whose validation gives up after a second.
func quickToFail(name string) *corev1.Pod {
	pod := testnode.MeshPod(name)
	pod.Spec.InitContainers[0].Args = append(pod.Spec.InitContainers[0].Args, "--probe-timeout=1s")
	return pod
}

func failedValidation(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.InitContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.LastTerminationState.Terminated != nil && s.LastTerminationState.Terminated.ExitCode == 126
	})
}

// flushRules empties a pod's chains, as `iptables -F` in the pod would.
func flushRules(t *testing.T, n *testnode.Node, pod *corev1.Pod) {
	t.Helper()
	n.InNetns(t, pod, "iptables-nft", "-t", "nat", "-F").Must(t)
}

func TestAJobThatMissesThePluginCompletesOnItsFirstAttempt(t *testing.T) {
	n := newNode(t)
	// The agent waits for a file that never comes, so the runtime's has no entry.
	n.InstallChart(t, testnode.Chart, "cniConfFileName=99-never.conflist")
	repairMetric(t, n, `istio_cni_mesh_pods{state="captured"}`, 0)

	template := testnode.NativeSidecar(testnode.MeshPod(""))
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	template.Spec.Containers[0].Command, template.Spec.Containers[0].Args = []string{"true"}, nil
	if _, err := n.Client.BatchV1().Jobs(template.Namespace).Create(t.Context(), &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "once"},
		Spec:       batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec}},
	}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	pod := n.WaitFor(t, repairPodOf(t, n, "job-name=once"), "to finish", func(p *corev1.Pod) bool {
		return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
	})
	if pod.Status.Phase != corev1.PodSucceeded || pod.Status.InitContainerStatuses[0].RestartCount != 0 {
		t.Errorf("the pod ended as %+v", pod.Status)
	}
	repairEvent(t, n, pod, "CaptureRepaired")
	if n.CheckEntry() == nil {
		t.Error("the entry was there, so the test proves nothing")
	}
}

func TestAPodThatStartedBeforeTheAgentIsRepairedInItsSandbox(t *testing.T) {
	n := newNode(t)
	pod := n.WaitFor(t, n.Create(t, testnode.WithProxyEnv(quickToFail("early"), "ISTIO_DUAL_STACK", "true")), "to fail validation", failedValidation)
	sandbox := n.PID(t, pod, "")
	n.Install(t, "repair.interval=1h")
	repairEvent(t, n, pod, "CaptureRepaired")
	repairMetric(t, n, `istio_cni_repair_pods_repaired_total{result="success",type="repair"}`, 1)
	n.ExpectCaptured(t, n.WaitReady(t, pod), testnode.IPv4, testnode.IPv6)
	if now := n.PID(t, pod, ""); now != sandbox {
		t.Errorf("its sandbox went from process %s to %s", sandbox, now)
	}
	if out := n.Exec(n.Agent(t), "install-cni", "istio-iptables", "inspect", "default/early").Must(t); !strings.Contains(out, "ISTIO_OUTPUT") {
		t.Errorf("inspect shows no rules:\n%s", out)
	}
}

func TestARunningPodWhoseRulesAreFlushed(t *testing.T) {
	n := newNode(t)
	n.Install(t, "repair.interval=1s")
	pod := n.StartPod(t, testnode.MeshPod("flushed"))
	repairMetric(t, n, `istio_cni_mesh_pods{state="captured"}`, 1)
	// This node gives every pod an IPv6 address, which this one does not capture.
	repairEvent(t, n, pod, "IPFamilyNotCaptured")

	flushRules(t, n, pod)
	repairEvent(t, n, pod, "PodNotCaptured")
	repairMetric(t, n, `istio_cni_mesh_pods{state="uncaptured"}`, 1)
	repairMetric(t, n, `istio_cni_mesh_pods{state="captured"}`, 0)
	n.ExpectUncaptured(t, pod)

	n.Install(t, "repair.runningPods=true")
	repairEvent(t, n, pod, "CaptureRepaired")
	repairMetric(t, n, `istio_cni_mesh_pods{state="uncaptured"}`, 0)
	n.ExpectCaptured(t, pod)
}

// wantOnlyPermission checks that the agent may do one of the two modes' writes, and no other.
func wantOnlyPermission(t *testing.T, n *testnode.Node, allowed string) {
	t.Helper()
	for _, request := range []string{"delete pods", "patch pods --subresource=status", "patch pods", "update pods --subresource=status", "create pods"} {
		ask := "kubectl auth can-i --as=system:serviceaccount:" + testnode.Namespace + ":istio-cni " + request
		if got := n.Try(strings.Fields(ask)...); (got.Code == 0) != (request == allowed) {
			t.Errorf("%s: %v", request, got)
		}
	}
}

func TestDeleteMode(t *testing.T) {
	n := newNode(t)
	n.LoadCNIImage(t)
	template := quickToFail("")
	template.Labels = map[string]string{"app": "web"}
	if _, err := n.Client.AppsV1().Deployments(template.Namespace).Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec: appsv1.DeploymentSpec{
			Selector: &metav1.LabelSelector{MatchLabels: template.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	broken := n.WaitFor(t, repairPodOf(t, n, "app=web"), "to fail validation", failedValidation)

	n.Install(t, "repair.repairPods=false", "repair.deletePods=true")
	wantOnlyPermission(t, n, "delete pods")
	repairEvent(t, n, broken, "DeleteBrokenPod")
	n.Kubectl(t, "rollout", "status", "deployment/web", "--timeout=2m")
	n.Kubectl(t, "wait", "--for=delete", "pod/"+broken.Name, "--timeout=2m")
	n.ExpectCaptured(t, n.WaitReady(t, repairPodOf(t, n, "app=web")))
	repairMetric(t, n, `istio_cni_repair_pods_repaired_total{result="success",type="delete"}`, 1)
}

func TestLabelMode(t *testing.T) {
	n := newNode(t)
	broken := n.WaitFor(t, n.Create(t, quickToFail("broken")), "to fail validation", failedValidation)
	n.Install(t, "repair.repairPods=false", "repair.labelPods=true")
	wantOnlyPermission(t, n, "patch pods --subresource=status")
	repairEvent(t, n, broken, "LabelBrokenPod")
	if got := repairPodOf(t, n, "cni.istio.io/uninitialized=true"); got.UID != broken.UID {
		t.Errorf("%s was labelled", got.Name)
	}
	repairMetric(t, n, `istio_cni_repair_pods_repaired_total{result="success",type="label"}`, 1)
}
