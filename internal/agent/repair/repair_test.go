package repair_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

const (
	inPlace  = "REPAIR_REPAIR_PODS=true"
	interval = 100 * time.Millisecond
	repaired = `istio_cni_repair_pods_repaired_total{result="success",type="repair"}`
)

func gauge(state string) string { return `istio_cni_mesh_pods{state="` + state + `"}` }

// node runs the real agent on real namespaces, with the test in the kubelet's place.
type node struct {
	*testagent.Node
	t    *testing.T
	proc *testagent.Proc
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

func (n *node) start(words ...string) *testagent.Agent {
	return n.Start(append([]string{fmt.Sprint("REPAIR_INTERVAL=", interval)}, words...)...).WaitReady()
}

func (n *node) sandbox(pod *corev1.Pod) *testagent.Netns {
	ns := testagent.NewNetns(n.t, "198.51.100.7/24")
	n.proc.Add(testagent.PodCgroup(pod.UID), ns)
	return ns
}

func (n *node) pod(name string, status corev1.PodStatus, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := n.MeshPod(name)
	pod.Status = status
	for _, edit := range edits {
		edit(pod)
	}
	return n.Create(pod)
}

func (n *node) patch(pod *corev1.Pod, patch string) {
	_, err := n.Server.Client.CoreV1().Pods(pod.Namespace).Patch(n.t.Context(), pod.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{FieldManager: "editor"})
	n.Must(err)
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

// rounds gives the agent time to do what it should not.
func rounds() { time.Sleep(8 * interval) }

func rules(ns *testagent.Netns) string {
	return ns.Run("nft -s list ruleset 2>/dev/null; iptables-legacy-save | grep -v '^[#:]' || true")
}

func captured(ns *testagent.Netns) bool { return strings.Contains(rules(ns), "15001") }

var starting = corev1.PodStatus{}

func TestAStartingPodIsRepairedAsSoonAsItHasASandbox(t *testing.T) {
	n := newNodeWithProc(t)
	early := n.pod("early", testagent.Broken())
	earlyNS := n.sandbox(early)
	a := n.start(inPlace, "REPAIR_INTERVAL=1h")
	n.wantEvents(early, "CaptureRepaired: the pod started without capture rules, and was given them in place (nftables)")

	late := n.pod("late", starting, func(p *corev1.Pod) { p.Annotations[sidecar.ExcludeOutboundPorts] = "5432" })
	a.WaitMetric(gauge("unknown"), 1)
	lateNS := testagent.NewNetns(t)
	n.proc.Add(testagent.PodCgroup(late.UID), lateNS)
	if rounds(); captured(lateNS) {
		t.Fatal("it was repaired before the primary CNI gave it an address")
	}
	lateNS.Run("ip address add 198.51.100.8/24 dev eth0")
	a.WaitMetric(gauge("captured"), 2)
	a.WaitMetric(repaired, 2)
	if !captured(earlyNS) || !captured(lateNS) || !strings.Contains(rules(lateNS), "5432") {
		t.Errorf("want each pod's own policy, got\n%s\n%s", rules(earlyNS), rules(lateNS))
	}

	// A successor with the same name is a new pod.
	n.Must(n.Server.Client.CoreV1().Pods(n.Name).Delete(t.Context(), "early", metav1.DeleteOptions{}))
	successor := n.pod("early", starting)
	n.sandbox(successor)
	n.wantEvents(successor, "CaptureRepaired")
}

func TestRepairUsesTheBackendThatThePluginReported(t *testing.T) {
	n := newNodeWithProc(t)
	a := n.start(inPlace)
	for _, backend := range []string{"iptables-legacy", "iptables-nft"} {
		plugin := agentapi.NewClient(n.Path("run"))
		n.Must(plugin.Report(agentapi.Report{Result: agentapi.Captured, Backend: backend, HostBackend: backend}))
		plugin.Close()
		a.WaitLog("backend=" + backend)
		pod := n.pod(backend, starting)
		ns := n.sandbox(pod)
		n.wantEvents(pod, "("+backend+")")
		ns.Run(backend + " -t nat -S ISTIO_OUTPUT")
	}
}

func TestARunningPodIsRepairedOnlyOnRequest(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("web", starting)
	ns := n.sandbox(pod)
	a := n.start(inPlace, "CAPTURE_BACKEND=iptables")
	n.wantEvents(pod, "CaptureRepaired")
	n.SetStatus(pod, testagent.Running())
	rounds()
	ns.Run("iptables-nft -t nat -F")
	a.WaitMetric(gauge("uncaptured"), 1)
	rounds()
	n.wantEvents(pod, "CaptureRepaired", "PodNotCaptured")
	if captured(ns) {
		t.Fatal("it was repaired unasked")
	}
	a.Stop()

	n.start(inPlace, "REPAIR_RUNNING_PODS=true").WaitMetric(gauge("captured"), 1)
	n.wantEvents(pod, "started without", "was running without", "PodNotCaptured")
	if !captured(ns) {
		t.Error("it has no rules")
	}
}

// foreignRules is a script that captures a pod, but not as we would.
func foreignRules(program string) string {
	return fmt.Sprintf("%[1]s -N ISTIO_REDIRECT; %[1]s -A ISTIO_REDIRECT -p tcp -j REDIRECT --to-ports 9; %[1]s -A OUTPUT -j ISTIO_REDIRECT; %[1]s -A PREROUTING -j ISTIO_REDIRECT", program+" -t nat")
}

func TestRulesThatExistAreNeverChanged(t *testing.T) {
	n := newNodeWithProc(t)
	before := map[*testagent.Netns]string{}
	for name, script := range map[string]string{
		"nft": foreignRules("iptables-nft"), "legacy": foreignRules("iptables-legacy"),
		"istio": `nft 'add table inet istio-proxy-nat; add chain inet istio-proxy-nat output { type nat hook output priority -100; }; add rule inet istio-proxy-nat output meta l4proto tcp redirect to :9'`,
	} {
		ns := n.sandbox(n.pod(name, starting))
		ns.Run(script)
		before[ns] = rules(ns)
	}
	a := n.start(inPlace, "REPAIR_RUNNING_PODS=true")
	a.WaitMetric(gauge("captured"), 3)
	rounds()
	for ns, want := range before {
		if got := rules(ns); got != want {
			t.Errorf("got\n%s\nwant\n%s", got, want)
		}
	}
}

func TestRepairYieldsToAPluginThatHoldsThePodsLock(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("web", starting)
	ns := n.sandbox(pod)
	lock, err := os.Open(ns.Path)
	n.Must(err)
	defer lock.Close()
	n.Must(unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	a := n.start(inPlace)
	a.WaitLog("listed the node's pods")
	if rounds(); captured(ns) {
		t.Fatal("it wrote without the lock")
	}
	ns.Run(foreignRules("iptables-nft"))
	want := rules(ns)
	n.Must(unix.Flock(int(lock.Fd()), unix.LOCK_UN))
	a.WaitMetric(gauge("captured"), 1)
	if got := rules(ns); got != want || a.Metric(repaired) != 0 {
		t.Errorf("got\n%s\nwant only the plugin's\n%s", got, want)
	}
}

func TestRulesThatArePartlyGoneAreReportedAndLeft(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("web", testagent.Running())
	ns := n.sandbox(pod)
	a := n.start(inPlace, "REPAIR_RUNNING_PODS=true")
	a.WaitMetric(repaired, 1)
	ns.Run("nft flush table ip istio-proxy-nat")
	a.WaitMetric(repaired, 2)
	ns.Run("nft flush chain ip istio-proxy-nat ISTIO_OUTPUT")
	left := rules(ns)
	n.wantEvents(pod, "only some of the pod's capture rules", "CaptureRepaired", "CaptureRepaired")
	a.WaitMetric(gauge("uncaptured"), 1)
	if got := rules(ns); got != left {
		t.Errorf("got\n%s\nwant\n%s", got, left)
	}
}

func TestWhatIsNeverRepaired(t *testing.T) {
	n := newNodeWithProc(t)
	n.Server.Namespace(t, n.Name+"-excluded")
	optOut := func(p *corev1.Pod) { p.Labels[sidecar.Inject] = "false" }
	pods := map[*corev1.Pod][]string{
		n.pod("finished", corev1.PodStatus{Phase: corev1.PodFailed}):                                                 nil,
		n.pod("host-network", starting, func(p *corev1.Pod) { p.Spec.HostNetwork = true }):                           nil,
		n.pod("istio-init", starting, func(p *corev1.Pod) { p.Spec.InitContainers[0].Name = sidecar.InitContainer }): nil,
		n.pod("opted-out", starting, optOut):                                                                         nil,
		n.pod("unselected", starting, func(p *corev1.Pod) { p.Labels["repair"] = "no" }):                             nil,
		n.pod("excluded", testagent.Broken(), func(p *corev1.Pod) { p.Namespace += "-excluded" }):                    {"is in excludeNamespaces"},
		n.pod("bad", starting, func(p *corev1.Pod) { p.Annotations[sidecar.ExcludeOutboundPorts] = "http" }):         {"excludeOutboundPorts"},
		n.pod("gvisor", testagent.Broken(), n.runtimeClass("gvisor")):                                                {"istio-init"},
	}
	relabelled, annotated := n.pod("relabelled", starting, optOut), n.pod("annotated", starting, func(p *corev1.Pod) { p.Annotations = nil })
	n.patch(annotated, fmt.Sprintf(`{"metadata":{"annotations":{%q:"{}"}}}`, sidecar.Status))
	pods[relabelled], pods[annotated] = []string{"by an edit"}, []string{"by an edit"}
	untouched := map[string]*testagent.Netns{"the host": n.proc.Host}
	for pod := range pods {
		untouched[pod.Name] = n.sandbox(pod)
	}
	// This pod's only process is in the host's namespace, and its address is now another pod's.
	stale := n.pod("stale", corev1.PodStatus{Phase: corev1.PodPending, PodIPs: []corev1.PodIP{{IP: "198.51.100.7"}}})
	n.proc.Add(testagent.PodCgroup(stale.UID), n.proc.Host)
	pods[stale] = nil

	settings := []string{inPlace, "REPAIR_RUNNING_PODS=true", "EXCLUDE_NAMESPACES=" + n.Name + "-excluded", "REPAIR_LABEL_SELECTORS=repair!=no"}
	a := n.start(settings...)
	a.WaitMetric(gauge("uncaptured"), 4)
	rounds()
	a.Stop()
	n.patch(relabelled, fmt.Sprintf(`{"metadata":{"labels":{%q:null}}}`, sidecar.Inject))
	n.start(settings...).WaitMetric(gauge("uncaptured"), 5)
	rounds()
	for pod, events := range pods {
		n.wantEvents(pod, events...)
	}
	for name, ns := range untouched {
		if got := rules(ns); got != "" {
			t.Errorf("%s got rules:\n%s", name, got)
		}
	}
}

func (n *node) runtimeClass(name string) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Handler: name}
		if _, err := n.Server.Client.NodeV1().RuntimeClasses().Create(n.t.Context(), class, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			n.Must(err)
		}
		p.Spec.RuntimeClassName = &name
	}
}

func TestAPodThatFailsValidationDespiteItsRulesIsExplained(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("vm", testagent.Broken())
	n.sandbox(pod)
	n.start(inPlace)
	n.wantEvents(pod, "CaptureRepaired")
	time.Sleep(time.Second) // a status has whole seconds
	n.SetStatus(pod, testagent.Broken())
	n.wantEvents(pod, "still fails validation", "CaptureRepaired")
}

func TestAFailedRepairIsTriedFiveTimes(t *testing.T) {
	n := newNode(t)
	pod := n.pod("web", testagent.Broken())
	a := n.start(inPlace) // without the node's /proc
	const failures = `istio_cni_repair_pods_repaired_total{result="fail",type="repair"}`
	a.WaitMetric(failures, 5)
	if rounds(); a.Metric(failures) != 5 {
		t.Error("it went on trying")
	}
	n.wantEvents(pod, "CaptureRepairFailed")
}

func TestMistakesInAPodAreSaidOnce(t *testing.T) {
	n := newNode(t)
	status := testagent.Running()
	status.PodIPs = []corev1.PodIP{{IP: "198.51.100.7"}, {IP: "2001:db8::7"}}
	pod := n.pod(strings.Repeat("long-", 49)+"name", status, func(p *corev1.Pod) {
		p.Annotations["traffic.sidecar.istio.io/includeOutbondPorts"] = "80"
		p.Annotations[sidecar.IncludeOutboundPorts] = "8443"
		p.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1337))}
	})
	for range 2 {
		a := n.start()
		a.WaitMetric(gauge("captured"), 1)
		rounds()
		n.wantEvents(pod, "IPFamilyNotCaptured", "did you mean "+sidecar.IncludeOutboundPorts, "ProxyIdentityShared", "SettingHasNoEffect")
		a.Stop()
	}
}
