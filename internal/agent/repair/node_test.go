package repair_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

const inPlace = "REPAIR_REPAIR_PODS=true"

// starting is the status of a pod that the kubelet has not yet reported on.
var starting = corev1.PodStatus{}

func gauge(state string) string { return `istio_cni_mesh_pods{state="` + state + `"}` }

func counted(mode, result string) string {
	return fmt.Sprintf(`istio_cni_repair_pods_repaired_total{result=%q,type=%q}`, result, mode)
}

var repaired = counted("repair", "success")

// node runs the real agent on real namespaces, with the test in the kubelet's place.
type node struct {
	*testagent.Node
	t    *testing.T
	proc *testagent.Proc
	// agent is the one that was started last.
	agent *testagent.Agent
}

func newNode(t *testing.T, rules ...rbacv1.PolicyRule) *node {
	t.Parallel()
	return &node{Node: testagent.NewNode(t, testkube.Shared(t), rules...), t: t}
}

func newNodeWithProc(t *testing.T) *node {
	n := newNode(t)
	testenv.Program(t, "nft")
	testenv.Program(t, "iptables-legacy")
	n.proc = testagent.NewProc(t, n.Path("proc"))
	return n
}

// launch starts an agent that checks often and logs each check, and does not wait for it.
func (n *node) launch(words ...string) *testagent.Agent {
	n.agent = n.Start(append([]string{"REPAIR_INTERVAL=100ms", "--log_output_level=cni-agent:debug"}, words...)...)
	return n.agent
}

func (n *node) start(words ...string) *testagent.Agent { return n.launch(words...).WaitReady() }

// sandbox is a pod's namespace, with an application, a stand-in for its proxy, and a peer to talk to.
type sandbox struct {
	*testagent.Netns
	traffic *testnet.Fixture
}

func (n *node) sandbox(pod *corev1.Pod) sandbox {
	traffic := testnet.NewFixture(n.t, capture.IPv4)
	netns := testagent.NetnsAt(n.t, traffic.Pod.Path)
	n.proc.Add(testagent.PodCgroup(pod.UID), netns)
	return sandbox{netns, traffic}
}

// holdLock takes the lock that the plugin holds while it writes a pod's rules.
func (n *node) holdLock(s sandbox) (release func()) {
	file, err := os.Open(s.Path)
	n.Must(err)
	n.t.Cleanup(func() { file.Close() })
	n.Must(unix.Flock(int(file.Fd()), unix.LOCK_EX))
	return func() { n.Must(unix.Flock(int(file.Fd()), unix.LOCK_UN)) }
}

// rules is everything in a namespace's netfilter, on all backends.
func rules(ns *testagent.Netns) string {
	return ns.Run("nft -s list ruleset 2>/dev/null; iptables-legacy-save | grep -v '^[#:]' || true")
}

func (n *node) pod(name string, status corev1.PodStatus, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := n.MeshPod(name)
	pod.Status = status
	for _, edit := range edits {
		edit(pod)
	}
	return n.Create(pod)
}

func (n *node) runtimeClass(name string) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Handler: name}
		_, err := n.Server.Client.NodeV1().RuntimeClasses().Create(n.t.Context(), class, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			n.Must(err)
		}
		p.Spec.RuntimeClassName = &name
	}
}

func (n *node) patch(pod *corev1.Pod, patch string) {
	_, err := n.Server.Client.CoreV1().Pods(pod.Namespace).Patch(n.t.Context(), pod.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{FieldManager: "editor"})
	n.Must(err)
}

// waitChecked waits until the agent has made a whole check of each pod as it is now. What the agent has
// not done to a pod by then, it has decided not to do. The first check to end may have begun earlier,
// so it waits for two.
func (n *node) waitChecked(pods ...*corev1.Pod) {
	n.t.Helper()
	before := n.agent.Log()
	for _, pod := range pods {
		current, err := n.Server.Client.CoreV1().Pods(pod.Namespace).Get(n.t.Context(), pod.Name, metav1.GetOptions{})
		n.Must(err)
		line := fmt.Sprintf(`msg="checked a pod" scope=repair pod=%s/%s resourceVersion=%s `, pod.Namespace, pod.Name, current.ResourceVersion)
		n.Eventually(pod.Name+" is checked", func() bool { return strings.Count(n.agent.Log(), line) >= strings.Count(before, line)+2 })
	}
}

// waitActing waits until the agent has begun an action on a pod.
func (n *node) waitActing(pod *corev1.Pod) {
	n.t.Helper()
	n.agent.WaitLog(fmt.Sprintf(`msg="acting on a pod" scope=repair pod=%s/%s `, pod.Namespace, pod.Name))
}

// logged counts the Events about a pod that the agent has logged. It logs each before it sends it.
func (n *node) logged(pod *corev1.Pod) int {
	return strings.Count(n.agent.Log(), fmt.Sprintf(" pod=%s/%s event=", pod.Namespace, pod.Name))
}

// wantEvents waits for the pod's Events, in order of reason, to hold these texts and for there to be no others.
func (n *node) wantEvents(pod *corev1.Pod, want ...string) {
	n.t.Helper()
	var got []string
	n.Eventually(fmt.Sprint(pod.Name, " has the Events ", want), func() bool { got = n.Events(pod); return len(got) >= len(want) })
	if !slices.EqualFunc(got, want, strings.Contains) {
		n.t.Errorf("%s: got Events %q, want %q", pod.Name, got, want)
	}
}
