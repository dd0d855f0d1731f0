//go:build bench

package bench_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testztunnel"
)

const (
	enrolledPods = `istio_cni_ambient_pods{state="enrolled"}`
	// ambientCheckInterval is the agent's default.
	ambientCheckInterval = 10 * time.Second
)

// ambientNode is a node in ambient mode with the chart's defaults, so pods get rules for DNS and for both
// families. The node's own network namespace is one that the benchmark made.
type ambientNode struct {
	*node
	block pluginBlock
	proc  *testagent.Proc
	proxy *testkube.Proxy
	pods  int
}

func newAmbientNode(b *testing.B, server *testkube.Server, nftables bool) *ambientNode {
	n := &ambientNode{node: emptyNode(b, server, testagent.Rule("", "pods/status", "patch"), testagent.WatchDaemonSet(),
		testagent.Rule("", "nodes", "list", "watch"), testagent.Rule("", "namespaces", "get", "list", "watch"))}
	n.block = pluginBlock{RunDir: n.Path("run"), Nftables: nftables, Ambient: true}
	n.CreateDaemonSet()
	n.proc, n.proxy = testagent.NewProc(b, n.Path("proc")), n.UseProxy()
	return n
}

func (n *ambientNode) startAgent() {
	n.agent = n.Start("AMBIENT_ENABLED=true", "ALLOW_SWITCH_TO_HOST_NS=true", "AMBIENT_DNS_CAPTURE=true", "AMBIENT_IPV6=true",
		"AMBIENT_RECONCILE_POD_RULES_ON_STARTUP=true", "REPAIR_REPAIR_PODS=true",
		fmt.Sprint("NATIVE_NFTABLES=", n.block.Nftables), "ZTUNNEL_UDS_ADDRESS="+n.Path("zt/ztunnel.sock")).WaitReady()
}

// startZtunnel returns once the stand-in has had its snapshot. With listen it opens ztunnel's ports in each pod.
func (n *ambientNode) startZtunnel(listen bool) *testztunnel.Ztunnel {
	z := testztunnel.Start(testztunnel.Options{Socket: n.Path("zt/ztunnel.sock"), MaxBackoff: 50 * time.Millisecond, NoListeners: !listen})
	n.b.Cleanup(z.Stop)
	for deadline := time.Now().Add(time.Minute); !z.Ready(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			n.b.Fatal("ztunnel has had no snapshot")
		}
	}
	return z
}

// createPod makes a pod's object, and a sandbox with an address of its own.
func (n *ambientNode) createPod(labelled bool) (*corev1.Pod, sandbox) {
	n.pods++
	pod := n.MeshPod(fmt.Sprint("pod-", n.pods))
	pod.Annotations, pod.Spec.InitContainers, pod.Spec.Containers = nil, nil, pod.Spec.Containers[:1]
	pod.Labels["app"], pod.Labels["pod-template-hash"] = "shop", "5d8f7c9b64"
	if labelled {
		pod.Labels[ambient.ModeLabel] = "ambient"
	}
	addr := netip.AddrFrom4([4]byte{198, 51, 100, byte(n.pods)})
	return n.Create(pod), n.sandbox(netip.PrefixFrom(addr, 24))
}

// run starts a pod's process in its sandbox, and reports that as the kubelet does.
func (n *ambientNode) run(pod *corev1.Pod, s sandbox) {
	n.proc.Add(testagent.PodCgroup(pod.UID), testagent.NetnsAt(n.b, s.Path))
	status := fmt.Appendf(nil, `{"status":{"phase":"Running","podIP":"%v","podIPs":[{"ip":"%[1]v"}]}}`, s.addrs[0].Addr())
	_, err := n.Server.Client.CoreV1().Pods(pod.Namespace).Patch(n.b.Context(), pod.Name, types.MergePatchType, status, metav1.PatchOptions{}, "status")
	n.Must(err)
}

// watchAnnotations returns a function that waits until so many more of the node's pods are annotated as enrolled.
func (n *ambientNode) watchAnnotations() (await func(count int)) {
	pods := n.Server.Client.CoreV1().Pods(n.Name)
	list, err := pods.List(n.b.Context(), metav1.ListOptions{Limit: 1})
	n.Must(err)
	changes, err := pods.Watch(n.b.Context(), metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	n.Must(err)
	annotated := map[string]bool{}
	return func(count int) {
		deadline := time.After(time.Minute)
		for want := len(annotated) + count; len(annotated) < want; {
			select {
			case change := <-changes.ResultChan():
				if pod, ok := change.Object.(*corev1.Pod); ok && pod.Annotations[ambient.Redirection] == ambient.Enabled {
					annotated[pod.Name] = true
				}
			case <-deadline:
				n.b.Fatalf("only %d of %d pods are annotated", len(annotated), want)
			}
		}
	}
}
