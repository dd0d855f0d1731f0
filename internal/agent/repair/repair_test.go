package repair_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestAStartingPodIsRepairedAsSoonAsItHasASandbox(t *testing.T) {
	n := newNodeWithProc(t)
	early := n.pod("early", testagent.Broken())
	earlyTraffic := n.sandbox(early).traffic
	earlyTraffic.WantCaptured(false)
	a := n.start(inPlace, "REPAIR_INTERVAL=1h")
	n.wantEvents(early, "CaptureRepaired: the pod started without capture rules, and was given them in place (nftables)")
	earlyTraffic.WantCaptured(true)

	late := n.pod("late", starting, func(p *corev1.Pod) { p.Annotations[sidecar.ExcludeOutboundPorts] = "3306" })
	a.WaitMetric(gauge("unknown"), 1)
	bare := testnet.Empty(t)
	lateNS := testagent.NetnsAt(t, bare.Path)
	n.proc.Add(testagent.PodCgroup(late.UID), lateNS)
	n.waitChecked(late)
	if got := rules(lateNS); got != "" {
		t.Fatalf("it was repaired before the primary CNI gave it an address:\n%s", got)
	}
	lateTraffic := testnet.FixtureAround(t, bare, capture.IPv4)
	a.WaitMetric(gauge("captured"), 2)
	a.WaitMetric(repaired, 2)
	lateTraffic.WantCaptured(true)
	for traffic, want := range map[*testnet.Fixture]string{earlyTraffic: testnet.Proxy, lateTraffic: "peer"} {
		if got := traffic.Send(traffic.Out(capture.IPv4, 3306)).Server; got != want {
			t.Errorf("port 3306 reached %s, want %s: each pod has its own exclusions", got, want)
		}
	}

	// A successor with the same name is a new pod.
	n.Delete(early)
	a.WaitMetric(gauge("captured"), 1)
	successor := n.pod("early", starting)
	successorTraffic := n.sandbox(successor).traffic
	n.wantEvents(successor, "CaptureRepaired")
	successorTraffic.WantCaptured(true)
}

func TestAmbientRulesAreNotASidecarsCapture(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("enrolled", starting)
	n.sandbox(pod).traffic.EnrolAsIstio(netfilter.IptablesNFT)
	a := n.start(inPlace)
	n.wantEvents(pod, "CaptureImpossible: the pod is not captured, and repair cannot change that: it has a sidecar, but its traffic goes through ambient rules; recreate it")
	a.WaitMetric(gauge("uncaptured"), 1)
}

func TestAHungPodDelaysNoOther(t *testing.T) {
	n := newNodeWithProc(t)
	hung := n.pod("hung", starting)
	hungBox := n.sandbox(hung)
	release := n.holdLock(hungBox)
	other := n.pod("other", starting)
	a := n.start(inPlace)
	n.waitActing(hung)

	otherBox := n.sandbox(other)
	n.wantEvents(other, "CaptureRepaired")
	otherBox.traffic.WantCaptured(true)
	if a.Metric(counted("repair", "fail")) != 0 {
		t.Error("the other pod was repaired only after the attempt on the hung one had timed out")
	}
	hungBox.traffic.WantCaptured(false)
	release()
	a.WaitMetric(repaired, 2)
	hungBox.traffic.WantCaptured(true)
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
		ns.traffic.WantCaptured(true)
	}
}

func TestARunningPodIsRepairedOnlyOnRequest(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("web", starting)
	ns := n.sandbox(pod)
	a := n.start(inPlace, "CAPTURE_BACKEND=iptables")
	n.wantEvents(pod, "CaptureRepaired")
	n.SetStatus(pod, testagent.Running())
	n.waitChecked(pod)
	ns.Run("iptables-nft -t nat -F")
	a.WaitMetric(gauge("uncaptured"), 1)
	n.waitChecked(pod)
	n.wantEvents(pod, "CaptureRepaired", "PodNotCaptured")
	ns.traffic.WantCaptured(false)
	a.Stop()

	n.start(inPlace, "REPAIR_RUNNING_PODS=true").WaitMetric(gauge("captured"), 1)
	n.wantEvents(pod, "started without", "was running without", "PodNotCaptured")
	ns.traffic.WantCaptured(true)
}

// foreignRules is a script that captures a pod, but not as we would.
func foreignRules(program string) string {
	const divert = "%[1]s -t nat -N %[3]s; %[1]s -t nat -A %[3]s -p tcp -j REDIRECT --to-ports 9; %[1]s -t nat -A %[2]s -j %[3]s"
	return fmt.Sprintf(divert, program, "OUTPUT", "ISTIO_REDIRECT") + "; " + fmt.Sprintf(divert, program, "PREROUTING", "ISTIO_IN_REDIRECT")
}

func TestRulesThatExistAreNeverChanged(t *testing.T) {
	n := newNodeWithProc(t)
	before := map[*testagent.Netns]string{}
	var pods []*corev1.Pod
	for name, script := range map[string]string{
		"nft": foreignRules("iptables-nft"), "legacy": foreignRules("iptables-legacy"),
		"istio": `nft 'add table inet istio-proxy-nat; add chain inet istio-proxy-nat output { type nat hook output priority -100; }; add rule inet istio-proxy-nat output meta l4proto tcp redirect to :9'`,
	} {
		pod := n.pod(name, starting)
		pods = append(pods, pod)
		ns := n.sandbox(pod).Netns
		ns.Run(script)
		before[ns] = rules(ns)
	}
	a := n.start(inPlace, "REPAIR_RUNNING_PODS=true")
	a.WaitMetric(gauge("captured"), 3)
	n.waitChecked(pods...)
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
	release := n.holdLock(ns)
	a := n.start(inPlace)
	n.waitActing(pod)
	ns.Run(foreignRules("iptables-nft"))
	want := rules(ns.Netns)
	release()
	a.WaitMetric(gauge("captured"), 1)
	if got := rules(ns.Netns); got != want || a.Metric(repaired) != 0 {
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
	ns.traffic.WantCaptured(true)
	ns.Run("nft flush chain ip istio-proxy-nat ISTIO_OUTPUT")
	left := rules(ns.Netns)
	n.wantEvents(pod, "only some of the pod's capture rules", "CaptureRepaired", "CaptureRepaired")
	a.WaitMetric(gauge("uncaptured"), 1)
	n.waitChecked(pod)
	if got := rules(ns.Netns); got != left {
		t.Errorf("got\n%s\nwant\n%s", got, left)
	}
}

func TestAPodWhoseJumpsLeadNowhereIsUncaptured(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("web", testagent.Running())
	ns := n.sandbox(pod)
	a := n.start(inPlace, "REPAIR_RUNNING_PODS=true")
	a.WaitMetric(repaired, 1)
	ns.Run("nft flush chain ip istio-proxy-nat ISTIO_REDIRECT")
	if got := ns.traffic.Send(ns.traffic.Out(capture.IPv4, 80)).Server; got != "peer" {
		t.Fatalf("the call reached %s, so the pod has lost nothing", got)
	}
	n.wantEvents(pod, "only some of the pod's capture rules", "CaptureRepaired")
	a.WaitMetric(gauge("uncaptured"), 1)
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
		n.pod("excluded", testagent.Broken(), func(p *corev1.Pod) { p.Namespace += "-excluded" }):                    {"is in excludeNamespaces"},
		n.pod("bad", starting, func(p *corev1.Pod) { p.Annotations[sidecar.ExcludeOutboundPorts] = "http" }):         {"excludeOutboundPorts"},
		n.pod("gvisor", testagent.Broken(), n.runtimeClass("gvisor")):                                                {"istio-init"},
	}
	relabelled, annotated := n.pod("relabelled", starting, optOut), n.pod("annotated", starting, func(p *corev1.Pod) { p.Annotations = nil })
	n.patch(annotated, fmt.Sprintf(`{"metadata":{"annotations":{%q:"{}"}}}`, sidecar.Status))
	pods[relabelled], pods[annotated] = []string{"by an edit"}, []string{"by an edit"}
	unselected := n.pod("unselected", starting, func(p *corev1.Pod) { p.Labels["repair"] = "no" })
	untouched := map[string]*testagent.Netns{"the host": n.proc.Host, unselected.Name: n.sandbox(unselected).Netns}
	for pod := range pods {
		untouched[pod.Name] = n.sandbox(pod).Netns
	}
	// This pod's only process is in the host's namespace, and its address is now another pod's.
	stale := n.pod("stale", corev1.PodStatus{Phase: corev1.PodPending, PodIPs: []corev1.PodIP{{IP: "198.51.100.7"}}})
	n.proc.Add(testagent.PodCgroup(stale.UID), n.proc.Host)
	pods[stale] = nil

	settings := []string{inPlace, "REPAIR_RUNNING_PODS=true", "EXCLUDE_NAMESPACES=" + n.Name + "-excluded", "REPAIR_LABEL_SELECTORS=repair!=no"}
	a := n.start(settings...)
	a.WaitMetric(gauge("uncaptured"), 4)
	n.waitChecked(relabelled)
	a.Stop()
	n.patch(relabelled, fmt.Sprintf(`{"metadata":{"labels":{%q:null}}}`, sidecar.Inject))
	n.start(settings...).WaitMetric(gauge("uncaptured"), 5)
	n.waitChecked(slices.Collect(maps.Keys(pods))...)
	pods[unselected] = nil
	for pod, events := range pods {
		n.wantEvents(pod, events...)
		if got := n.logged(pod); got != len(events) {
			t.Errorf("%s: the agent logged %d Events, want %d", pod.Name, got, len(events))
		}
	}
	for name, ns := range untouched {
		if got := rules(ns); got != "" {
			t.Errorf("%s got rules:\n%s", name, got)
		}
	}

	// Agents of other releases read and write the same file.
	note := n.Path("run/outsiders/" + string(relabelled.UID))
	_, err := os.Stat(note)
	n.Must(err)
	n.Delete(relabelled)
	n.Eventually("the note of a deleted pod goes", func() bool { _, err := os.Stat(note); return os.IsNotExist(err) })
}

func TestAPodThatFailsValidationDespiteItsRulesIsExplained(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("vm", testagent.Broken())
	n.sandbox(pod)
	n.start(inPlace)
	n.wantEvents(pod, "CaptureRepaired")
	n.waitChecked(pod)
	if got := n.logged(pod); got != 1 {
		t.Errorf("got %d Events, though the pod has not failed since it was repaired", got)
	}
	failedAgain := testagent.Broken()
	failedAgain.InitContainerStatuses[0].LastTerminationState.Terminated.StartedAt.Time = time.Now().Add(time.Second) // a status has whole seconds
	n.SetStatus(pod, failedAgain)
	n.wantEvents(pod, "still fails validation", "CaptureRepaired")
}

func TestAFailedRepairIsTriedFiveTimes(t *testing.T) {
	n := newNode(t)
	pod := n.pod("web", testagent.Broken())
	a := n.start(inPlace) // without the node's /proc
	failures := counted("repair", "fail")
	a.WaitMetric(failures, 5)
	n.waitChecked(pod)
	if a.Metric(failures) != 5 {
		t.Error("it went on trying")
	}
	n.wantEvents(pod, "CaptureRepairFailed")
}

func TestMistakesInAPodAreReportedOnceEvenAcrossRestarts(t *testing.T) {
	n := newNode(t)
	status := testagent.Running()
	status.PodIPs = []corev1.PodIP{{IP: "198.51.100.7"}, {IP: "2001:db8::7"}}
	pod := n.pod(strings.Repeat("long-", 49)+"name", status, func(p *corev1.Pod) {
		p.Annotations["traffic.sidecar.istio.io/includeOutbondPorts"] = "80"
		p.Annotations[sidecar.IncludeOutboundPorts] = "8443"
		p.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1337))}
	})
	for run := 1; run <= 2; run++ {
		a := n.start()
		a.WaitMetric(gauge("captured"), 1)
		n.patch(pod, fmt.Sprintf(`{"metadata":{"labels":{"run":"%d"}}}`, run))
		n.waitChecked(pod)
		if got := n.logged(pod); got != 4 {
			t.Errorf("the agent logged %d Events, want each of the 4 once", got)
		}
		// Warnings are sent in order, so once a later one has arrived, the server has answered all of these.
		marker := n.pod(fmt.Sprint("marker-", run), starting, func(p *corev1.Pod) { p.Annotations[sidecar.IncludeOutboundPorts] = "8443" })
		n.wantEvents(marker, "SettingHasNoEffect")
		n.Delete(marker)
		n.wantEvents(pod, "IPFamilyNotCaptured", "did you mean "+sidecar.IncludeOutboundPorts, "ProxyIdentityShared", "SettingHasNoEffect")
		a.Stop()
	}
}
