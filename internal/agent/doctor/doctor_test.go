package doctor_test

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/doctor"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

// examine runs the command, and returns what it found as "status name: detail => remedy" lines.
func examine(t *testing.T, a *testagent.Agent, settings ...string) (ok bool, lines string) {
	cmd := a.Command(slices.Concat([]string{"doctor", "-o", "json", "HEALTH_PORT=" + strconv.Itoa(a.HealthPort)}, settings)...)
	out, _ := cmd.Output()
	var report doctor.Report
	if err := json.Unmarshal(out, &report); err != nil || report.OK != cmd.ProcessState.Success() {
		t.Fatalf("%v, %v:\n%s", cmd.ProcessState, err, out)
	}
	for _, c := range report.Checks {
		lines += string(c.Status) + " " + c.Name + ": " + c.Detail + " => " + c.Remedy + "\n"
		if c.Remedy == "" && (c.Status == doctor.Fail || c.Status == doctor.Warn) {
			t.Errorf("no remedy: %+v", c)
		}
	}
	return report.OK, lines
}

func TestAHealthyNodePasses(t *testing.T) {
	t.Parallel()
	n := testagent.NewNode(t, testkube.Shared(t))
	proc := testagent.NewProc(t, n.Path("proc"))
	n.Write("proc/1/root/usr/sbin/iptables-nft-restore", "")
	proc.Add(testagent.PodCgroup(n.Create(n.MeshPod("web")).UID), testagent.NewNetns(t, "198.51.100.7/24"))
	a := n.Start("REPAIR_REPAIR_PODS=true", "EXCLUDE_NAMESPACES=a,b").WaitReady()
	a.WaitMetric(`istio_cni_mesh_pods{state="captured"}`, 1)
	if ok, lines := examine(t, a, "EXCLUDE_NAMESPACES=a,b"); !ok || strings.Count("\n"+lines, "\npass ") != 11 {
		t.Errorf("want 11 passes:\n%s", lines)
	}
	text, err := n.Command("doctor", "EXCLUDE_NAMESPACES=a,b", "HEALTH_PORT="+strconv.Itoa(a.HealthPort)).Output()
	if err != nil || !strings.Contains(string(text), "PASS  pods              "+n.Name+"/web is captured\n") {
		t.Errorf("%v:\n%s", err, text)
	}
}

func TestRemediesArriveApartFromTheirCauses(t *testing.T) {
	t.Parallel()
	n := testagent.NewNode(t, testkube.Shared(t))
	pod := n.MeshPod("web")
	pod.Status = testagent.Broken()
	pod.Annotations["traffic.sidecar.istio.io/includeOutbondPorts"] = "80"
	n.Create(pod)
	n.Write("net.d/00-a.conf", `{"type":"multus"}`)
	a := n.Start()
	a.WaitLog("Multus")
	_, lines := examine(t, a, "EXCLUDE_NAMESPACES="+n.Name)
	for _, want := range []string{
		`fail agent: the agent is not ready: .*Multus.* => install with chained=false`,
		`fail pods: .*so the plugin skips its pods => take it off that list`,
		`warn pods: .*is not known and is ignored => did you mean`,
	} {
		if !regexp.MustCompile(want).MatchString(lines) {
			t.Errorf("want %q in:\n%s", want, lines)
		}
	}
}

func TestEachFaultIsNamed(t *testing.T) {
	const primary = "net.d/10-primary.conflist"
	type node = *testagent.Agent
	for name, tc := range map[string]struct {
		fault    func(node)
		settings []string
		want     []string
	}{
		"the configuration is elsewhere on the node": {fault: func(a node) {
			a.Must(os.Remove(a.Path(primary)))
			a.Write("proc/1/root/var/snap/microk8s/current/args/cni-network/10-a.conflist", "")
		}, want: []string{"fail config-directory", "=> set platform=microk8s"}},
		"the configuration is in the usual place": {fault: func(a node) {
			a.Must(os.Remove(a.Path(primary)))
			a.Write("proc/1/root/etc/cni/net.d/10-a.conflist", "")
		}, settings: []string{"CNI_NET_DIR=/etc/other"}, want: []string{"fail config-directory", "=> set cniConfDir=/etc/cni/net.d"}},
		"the node says what it is": {fault: func(a node) {
			a.Must(os.Remove(a.Path(primary)))
			_, err := a.Server.Client.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: a.Name}, Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: "v1.34.1+k3s1"}},
			}, metav1.CreateOptions{})
			a.Must(err)
		}, want: []string{"fail config-directory", "=> set platform=k3s"}},
		"the programs are elsewhere": {fault: func(a node) {
			a.Must(os.Remove(a.Path("bin/ptp")))
			a.Write("proc/1/root/home/kubernetes/bin/ptp", "")
		}, want: []string{"fail binary-directory", "=> set platform=gke"}},
		"a damaged first file": {fault: func(a node) { a.Write("net.d/00-a.conf", "") }, want: []string{"fail runtime-file", "00-a.conf"}},
		"Multus": {
			fault: func(a node) { a.Write("net.d/00-a.conf", `{"type":"multus"}`) }, want: []string{"fail entry", "=> install with chained=false"},
		},
		"no entry":       {fault: func(a node) { a.Write(primary, testagent.Primary) }, want: []string{"fail entry", "has no entry"}},
		"an older entry": {settings: []string{"EXCLUDE_NAMESPACES=new"}, want: []string{"fail entry", "differs"}},
		"no standalone":  {settings: []string{"CHAINED_CNI_PLUGIN=false"}, want: []string{"fail entry", "YYY-istio-cni.conf is missing"}},
		"an unused file": {
			fault: func(a node) { a.Write("net.d/05-a.conflist", testagent.Primary) }, settings: []string{"CNI_CONF_NAME=10-primary.conflist"},
			want: []string{"fail entry", "the runtime uses 05-a.conflist => clear cniConfFileName"},
		},
		"no binary":      {fault: func(a node) { a.Must(os.Remove(a.Path("bin/istio-cni"))) }, want: []string{"fail binary: /opt/cni/bin/istio-cni is missing"}},
		"another binary": {fault: func(a node) { a.Write("bin/istio-cni", "other") }, want: []string{"fail binary", "not this agent's version"}},
		"a dead token": {fault: func(a node) {
			a.Write("run/istio-cni-kubeconfig", strings.Replace(a.Read("run/istio-cni-kubeconfig"), `token: "`, `token: "dead`, 1))
		}, want: []string{"fail credential", "rejects the plugin's token"}},
		"a stopped agent": {want: []string{"fail agent", "does not answer"}},
		"no iptables on the host": {
			fault: func(a node) { a.Write("proc/1/root/etc/hostname", "") }, settings: []string{"CAPTURE_BACKEND=iptables"},
			want: []string{"fail host-backends", "backend=auto"},
		},
		"a pod that fails validation": {fault: func(a node) { a.SetStatus(a.Create(a.MeshPod("web")), testagent.Broken()) }, want: []string{"fail pods", "/web is not captured"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := testagent.NewNode(t, testkube.Shared(t)).Start().WaitReady()
			a.WaitLog("listed the node's pods")
			a.Must(a.Process.Signal(syscall.SIGSTOP)) // or it would fix the fault
			if tc.fault != nil {
				tc.fault(a)
			}
			ok, lines := examine(t, a, tc.settings...)
			if ok || !slices.ContainsFunc(strings.Split(lines, "\n"), func(line string) bool {
				return !slices.ContainsFunc(tc.want, func(part string) bool { return !strings.Contains(line, part) })
			}) {
				t.Errorf("want a line with %q:\n%s", tc.want, lines)
			}
		})
	}
}
