package testagent

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

// MeshPod is an injected pod on the node, with istio-validation, that has not been created yet.
func (n *Node) MeshPod(name string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: n.Name, Name: name, Labels: map[string]string{}, Annotations: map[string]string{sidecar.Status: "{}"}},
		Spec: corev1.PodSpec{
			NodeName: n.Name, TerminationGracePeriodSeconds: new(int64(0)),
			InitContainers: []corev1.Container{{Name: sidecar.ValidationContainer, Image: "proxy"}},
			Containers:     []corev1.Container{{Name: "app", Image: "app"}, {Name: sidecar.ProxyContainer, Image: "proxy"}},
		},
	}
}

// Create creates a pod, and then gives it the status that it was passed with, as a kubelet would.
func (n *Node) Create(pod *corev1.Pod) *corev1.Pod {
	n.t.Helper()
	created, err := n.Server.Client.CoreV1().Pods(pod.Namespace).Create(n.t.Context(), pod, metav1.CreateOptions{})
	n.Must(err)
	// A read at a resource version waits for the server's cache, from which the agent's lists are served.
	_, err = n.Server.Client.CoreV1().Pods(pod.Namespace).List(n.t.Context(), metav1.ListOptions{
		FieldSelector: "metadata.name=" + pod.Name, ResourceVersion: created.ResourceVersion,
	})
	n.Must(err)
	if pod.Status.Phase != "" {
		n.SetStatus(created, pod.Status)
	}
	return created
}

// SetStatus writes a pod's status.
func (n *Node) SetStatus(pod *corev1.Pod, status corev1.PodStatus) {
	n.t.Helper()
	pods := n.Server.Client.CoreV1().Pods(pod.Namespace)
	now, err := pods.Get(n.t.Context(), pod.Name, metav1.GetOptions{})
	n.Must(err)
	now.Status = status
	_, err = pods.UpdateStatus(n.t.Context(), now, metav1.UpdateOptions{})
	n.Must(err)
}

// Delete deletes a pod, which goes at once, since a MeshPod has no grace period.
func (n *Node) Delete(pod *corev1.Pod) {
	n.t.Helper()
	n.Must(n.Server.Client.CoreV1().Pods(pod.Namespace).Delete(n.t.Context(), pod.Name, metav1.DeleteOptions{}))
}

// Running is the status of a MeshPod that has passed validation.
func Running() corev1.PodStatus {
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	return corev1.PodStatus{
		Phase: corev1.PodRunning,
		InitContainerStatuses: []corev1.ContainerStatus{{
			Name: sidecar.ValidationContainer, State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: "Completed"}},
		}},
		ContainerStatuses: []corev1.ContainerStatus{{Name: "app", State: running}, {Name: sidecar.ProxyContainer, State: running}},
	}
}

// Broken is the status of a MeshPod that is waiting to retry a validation that it has just failed.
func Broken() corev1.PodStatus {
	return corev1.PodStatus{Phase: corev1.PodPending, InitContainerStatuses: []corev1.ContainerStatus{{
		Name:                 sidecar.ValidationContainer,
		State:                corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}},
		LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 126, StartedAt: metav1.Now()}},
	}}}
}

// Events returns a pod's Events as "reason: message", sorted.
func (n *Node) Events(pod *corev1.Pod) []string {
	n.t.Helper()
	list, err := n.Server.Client.CoreV1().Events(pod.Namespace).List(n.t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(pod.UID)})
	n.Must(err)
	var events []string
	for _, e := range list.Items {
		events = append(events, e.Reason+": "+e.Message)
	}
	slices.Sort(events)
	return events
}
