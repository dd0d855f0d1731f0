package testnode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// StandInImage is on every node. Its entry point is ./standin, which takes the arguments "proxy sidecar"
// or "app". It also has sh, sleep, true, false, cat, echo, ls and id.
const StandInImage = "localhost/standin:test"

// PlainPod is a pod outside the mesh, in the default namespace, with the container "app".
func PlainPod(name string) *corev1.Pod {
	return &corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceDefault, Annotations: map[string]string{}},
		Spec: corev1.PodSpec{
			Containers:                   []corev1.Container{container("app", StandInImage, 1000, "app")},
			AutomountServiceAccountToken: new(false),
		},
	}
}

// SidecarPod is PlainPod as injected with a proxy, but with no init container. Nothing holds it back if
// it is not captured.
func SidecarPod(name string) *corev1.Pod {
	pod := PlainPod(name)
	pod.Annotations["sidecar.istio.io/status"] = `{"initContainers":null,"containers":["istio-proxy"]}`
	pod.Spec.Containers = append(pod.Spec.Containers, container("istio-proxy", StandInImage, 1337, "proxy", "sidecar"))
	return pod
}

// MeshPod is a pod as istiod injects it when CNI is on: SidecarPod with istio-validation.
func MeshPod(name string) *corev1.Pod {
	validation := container("istio-validation", CNIImage, 1337, injectedArgs("--run-validation", "--skip-rule-apply")...)
	pod := withInit(name, validation)
	pod.Annotations["sidecar.istio.io/interceptionMode"] = "REDIRECT"
	pod.Annotations["traffic.sidecar.istio.io/includeOutboundIPRanges"] = "*"
	pod.Annotations["traffic.sidecar.istio.io/includeInboundPorts"] = "*"
	pod.Annotations["traffic.sidecar.istio.io/excludeInboundPorts"] = "15020"
	return pod
}

// InitPod is a pod as istiod injects it when CNI is off: SidecarPod with istio-init.
func InitPod(name string) *corev1.Pod {
	init := container("istio-init", CNIImage, 0, injectedArgs()...)
	init.SecurityContext.ReadOnlyRootFilesystem = new(false)
	init.SecurityContext.Capabilities.Add = []corev1.Capability{"NET_ADMIN", "NET_RAW"}
	return withInit(name, init)
}

// NativeSidecar turns the pod's proxy into an init container that keeps running.
func NativeSidecar(pod *corev1.Pod) *corev1.Pod {
	proxy := pod.Spec.Containers[1]
	proxy.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	pod.Spec.Containers, pod.Spec.InitContainers = pod.Spec.Containers[:1], append(pod.Spec.InitContainers, proxy)
	pod.Annotations["sidecar.istio.io/status"] = fmt.Sprintf(`{"initContainers":[%q,"istio-proxy"],"containers":null}`, pod.Spec.InitContainers[0].Name)
	return pod
}

// WithProxyEnv sets a variable as the mesh's proxyMetadata does: on each container that istiod injects.
func WithProxyEnv(pod *corev1.Pod, name, value string) *corev1.Pod {
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, c := range containers {
			if strings.HasPrefix(c.Name, "istio-") {
				containers[i].Env = append(c.Env, corev1.EnvVar{Name: name, Value: value})
			}
		}
	}
	return pod
}

func withInit(name string, init corev1.Container) *corev1.Pod {
	pod := SidecarPod(name)
	pod.Annotations["sidecar.istio.io/status"] = fmt.Sprintf(`{"initContainers":[%q],"containers":["istio-proxy"]}`, init.Name)
	pod.Spec.InitContainers = []corev1.Container{init}
	return pod
}

func injectedArgs(last ...string) []string {
	return append([]string{
		"istio-iptables", "-p", "15001", "-z", "15006", "-u", "1337", "-m", "REDIRECT",
		"-i", "*", "-x", "", "-b", "*", "-d", "15090,15021,15020", "--log_output_level=default:info",
	}, last...)
}

func container(name, image string, id int64, args ...string) corev1.Container {
	return corev1.Container{
		Name: name, Image: image, ImagePullPolicy: corev1.PullNever, Args: args,
		SecurityContext: &corev1.SecurityContext{
			RunAsUser: &id, RunAsGroup: &id, RunAsNonRoot: new(id != 0),
			ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
			Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		},
	}
}

// Create creates a pod, loading CNIImage if it needs that, and does not wait.
func (n *Node) Create(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	if slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool { return c.Image == CNIImage }) {
		n.LoadCNIImage(t)
	}
	created, err := n.Client.CoreV1().Pods(pod.Namespace).Create(context.Background(), pod, metav1.CreateOptions{})
	check(t, err)
	return created
}

// StartPod creates a pod and waits until it is ready.
func (n *Node) StartPod(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	return n.WaitReady(t, n.Create(t, pod))
}

// WaitFor waits until done accepts the pod of this name, and returns it as it then is.
func (n *Node) WaitFor(t testing.TB, pod *corev1.Pod, what string, done func(*corev1.Pod) bool) (now *corev1.Pod) {
	t.Helper()
	Eventually(t, "pod "+pod.Name+" "+what, func() (err error) {
		now, err = n.Client.CoreV1().Pods(pod.Namespace).Get(context.Background(), pod.Name, metav1.GetOptions{})
		if err == nil && !done(now) {
			return errors.New(describe(now))
		}
		return err
	})
	return now
}

// WaitReady waits until the pod of this name is ready.
func (n *Node) WaitReady(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	return n.WaitFor(t, pod, "to be ready", func(pod *corev1.Pod) bool {
		return pod.Status.PodIP != "" && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
	})
}

// WaitForNewSandbox waits until the pod is ready again, with a new address and new containers.
func (n *Node) WaitForNewSandbox(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	n.WaitFor(t, pod, "to get a new sandbox", func(now *corev1.Pod) bool {
		return now.Status.PodIP != "" && now.Status.PodIP != pod.Status.PodIP &&
			!slices.ContainsFunc(now.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.RestartCount == 0 || c.State.Running == nil })
	})
	return n.WaitReady(t, pod)
}

// Delete deletes pods gracefully, and waits until the kubelet has torn them down.
func (n *Node) Delete(t testing.TB, pods ...*corev1.Pod) {
	t.Helper()
	for _, pod := range pods {
		check(t, n.Client.CoreV1().Pods(pod.Namespace).Delete(context.Background(), pod.Name, metav1.DeleteOptions{}))
	}
	for _, pod := range pods {
		Eventually(t, "pod "+pod.Name+" to go", func() error {
			now, err := n.Client.CoreV1().Pods(pod.Namespace).Get(context.Background(), pod.Name, metav1.GetOptions{})
			switch {
			case apierrors.IsNotFound(err):
				return nil
			case err == nil && now.UID == pod.UID:
				return errors.New(describe(now))
			}
			return err
		})
	}
}

func describe(pod *corev1.Pod) string {
	text := fmt.Sprintf("%s is %s (deleted: %v)", pod.Name, pod.Status.Phase, pod.DeletionTimestamp != nil)
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		text += fmt.Sprintf("\n  %s: ready %v, %d restarts, %s", c.Name, c.Ready, c.RestartCount, strings.ReplaceAll(c.State.String(), "\n", " "))
	}
	return text
}

// Exec runs a command in one of a pod's containers, with kubectl exec.
func (n *Node) Exec(pod *corev1.Pod, container string, args ...string) Result {
	return n.Try(append([]string{"kubectl", "exec", "-n", pod.Namespace, pod.Name, "-c", container, "--"}, args...)...)
}

// Logs returns what one of a pod's containers has written.
func (n *Node) Logs(pod *corev1.Pod, container string) (string, error) {
	text, err := n.Client.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, &corev1.PodLogOptions{Container: container}).DoRaw(context.Background())
	return string(text), err
}

// PID returns the id, in the node, of a running container's process; for container "", of the sandbox's.
// It asks the runtime, so it works while the API server is paused.
func (n *Node) PID(t testing.TB, pod *corev1.Pod, container string) (pid string) {
	t.Helper()
	filter := fmt.Sprintf(`labels."io.kubernetes.pod.uid"==%s,labels."io.kubernetes.container.name"==%s`, pod.UID, container)
	if container == "" {
		filter = fmt.Sprintf(`labels."io.kubernetes.pod.uid"==%s,labels."io.cri-containerd.kind"==sandbox`, pod.UID)
	}
	Eventually(t, "a process of pod "+pod.Name, func() error {
		ids := strings.Fields(n.Run(t, "ctr", "-n", "k8s.io", "containers", "list", "-q", filter))
		for line := range strings.Lines(n.Try("ctr", "-n", "k8s.io", "tasks", "list").Stdout) {
			if task := strings.Fields(line); len(task) == 3 && slices.Contains(ids, task[0]) && task[2] == "RUNNING" {
				pid = task[1]
				return nil
			}
		}
		return errors.New("none runs")
	})
	return pid
}

// InNetns runs one of the node's programs in a pod's network namespace.
func (n *Node) InNetns(t testing.TB, pod *corev1.Pod, args ...string) Result {
	t.Helper()
	return n.Try(append([]string{"nsenter", "--net", "--target", n.PID(t, pod, "")}, args...)...)
}
