package agent

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

const primaryFile = "net.d/10-primary.conflist"

func installed(n *testagent.Node) bool {
	return strings.Contains(n.Read(primaryFile), `"istio-cni"`) && n.Read("run/istio-cni-kubeconfig") != ""
}

func uninstalled(n *testagent.Node) bool {
	return n.Read(primaryFile) == testagent.Primary && n.Read("run/istio-cni-kubeconfig") == "" && n.Read("bin/istio-cni") != ""
}

// withDaemonSet is a node as our chart sets it up.
func withDaemonSet(t *testing.T) *testagent.Node {
	n := testagent.NewNode(t, testkube.Shared(t), testagent.Rule("apps", "daemonsets", "get", "list", "watch"))
	labels := map[string]string{"k8s-app": daemonSetName}
	_, err := n.Server.Client.AppsV1().DaemonSets(n.Name).Create(t.Context(), &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: daemonSetName},
		Spec: appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec:       corev1.PodSpec{NodeSelector: map[string]string{"mesh": "on"}, Containers: []corev1.Container{{Name: "a", Image: "a"}}},
		}},
	}, metav1.CreateOptions{})
	n.Must(err)
	_, err = n.Server.Client.CoreV1().Nodes().Create(t.Context(),
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{"mesh": "on"}}}, metav1.CreateOptions{})
	n.Must(err)
	return n
}

func TestRestartIsNotUninstall(t *testing.T) {
	ctx, client := t.Context(), testkube.Shared(t).Client
	deleteSet := func(n *testagent.Node, policy metav1.DeletionPropagation) {
		n.Must(client.AppsV1().DaemonSets(n.Name).Delete(ctx, daemonSetName, metav1.DeleteOptions{PropagationPolicy: &policy}))
	}
	revoke := func(n *testagent.Node) {
		n.Must(client.RbacV1().ClusterRoleBindings().Delete(ctx, n.Role, metav1.DeleteOptions{}))
	}
	for name, tc := range map[string]struct {
		before func(*testing.T, *testagent.Node)
		want   func(*testagent.Node) bool
	}{
		"a restart":               {func(*testing.T, *testagent.Node) {}, installed},
		"a restart with no RBAC":  {func(_ *testing.T, n *testagent.Node) { revoke(n) }, installed},
		"a restart in an outage":  {func(t *testing.T, n *testagent.Node) { n.Server.Pause(t) }, installed},
		"a restart, token dead":   {func(_ *testing.T, n *testagent.Node) { n.Write("account/token", "dead") }, installed},
		"a deleted DaemonSet":     {func(_ *testing.T, n *testagent.Node) { deleteSet(n, metav1.DeletePropagationBackground) }, uninstalled},
		"a terminating DaemonSet": {func(_ *testing.T, n *testagent.Node) { deleteSet(n, metav1.DeletePropagationForeground) }, uninstalled},
		"a DaemonSet deleted after its RBAC and token": {func(_ *testing.T, n *testagent.Node) {
			revoke(n)
			n.Write("account/token", "dead")
			deleteSet(n, metav1.DeletePropagationBackground)
		}, uninstalled},
		"a node that is no longer selected": {func(_ *testing.T, n *testagent.Node) {
			_, err := client.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, []byte(`{"metadata":{"labels":{"mesh":"off"}}}`), metav1.PatchOptions{})
			n.Must(err)
		}, uninstalled},
	} {
		t.Run(name, func(t *testing.T) {
			n := withDaemonSet(t)
			a := n.Start("--log_output_level=all:debug").WaitReady()
			a.WaitLog("watching DaemonSet")
			tc.before(t, n)
			a.Stop()
			if !tc.want(n) {
				t.Errorf("the primary's file is now %s", n.Read(primaryFile))
			}
		})
	}
}

func TestAnAgentOfAnotherDaemonSetNeverUninstalls(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t), testagent.Rule("apps", "daemonsets", "get", "list", "watch"))
	a := n.Start("POD_NAME=renamed-x7z").WaitReady()
	a.WaitLog("there is no DaemonSet")
	if a.Stop(); !installed(n) {
		t.Error("it uninstalled")
	}
}

func TestUnderIstiosRBACTheCommandUninstalls(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	a := n.Start().WaitReady()
	a.WaitLog("install-cni uninstall")
	if a.Stop(); !installed(n) {
		t.Fatal("it uninstalled")
	}

	a = n.Start().WaitReady()
	if out, err := n.Command("uninstall", "KUBERNETES_SERVICE_HOST=").CombinedOutput(); err != nil || !uninstalled(n) {
		t.Fatalf("beside a running agent: %v\n%s", err, out)
	}
	a.Eventually("the agent says why it is not ready", func() bool {
		_, reason := a.Get(a.HealthPort, "/readyz")
		return strings.Contains(reason, "uninstall was run")
	})
	a.Stop()
	if out, err := n.Command("uninstall", "--purge").CombinedOutput(); err != nil || n.Read("bin/istio-cni") != "" || n.Read(primaryFile) != testagent.Primary {
		t.Errorf("purge: %v\n%s", err, out)
	}
}

func TestASuccessorWaitsItsTurn(t *testing.T) {
	n := withDaemonSet(t)
	old := n.Start().WaitReady()
	successor := n.Start("EXCLUDE_NAMESPACES=newer")
	successor.WaitLog(errPredecessor.Error())
	if strings.Contains(n.Read(primaryFile), "newer") {
		t.Fatal("both agents write")
	}
	successor.WaitReady().WaitLog("standing by")
	old.Stop()
	n.Eventually("the successor takes over", func() bool { return strings.Contains(n.Read(primaryFile), "newer") })
}

func TestHealthAndMetricsDuringAnOutage(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	n.Server.Pause(t)
	n.Write(primaryFile, "{")
	a := n.Start()
	a.WaitLog("10-primary.conflist is left alone")
	code, reason := a.Get(a.HealthPort, "/readyz")
	if alive, _ := a.Get(a.HealthPort, "/healthz"); alive != http.StatusOK || code != http.StatusServiceUnavailable || !strings.Contains(reason, "cannot be loaded") {
		t.Errorf("/healthz %d, /readyz %d %s", alive, code, reason)
	}
	a.WaitMetric("istio_cni_install_ready", 0)

	n.Write(primaryFile, testagent.Primary)
	a.WaitReady().WaitMetric("istio_cni_install_ready", 1)
	n.Must(os.Remove(n.Path("account/token")))
	a.WaitMetric("istio_cni_install_ready", 0)
	for _, series := range []string{
		`istio_cni_installs_total{result="SUCCESS"}`, `istio_cni_installs_total{result="CREATE_KUBECONFIG_FAILURE"}`,
		"go_goroutines", "process_open_fds", "process_resident_memory_bytes",
	} {
		if got := a.Metric(series); got < 1 {
			t.Errorf("%s is %v", series, got)
		}
	}
}

func TestTheSocket(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	pod := n.Create(n.MeshPod("web"))
	ref := agentapi.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
	a := n.Start().WaitReady()
	a.WaitLog("listed the node's pods")
	n.Must(os.Remove(n.Path("run/" + agentapi.SocketFile)))
	resume := n.Server.Pause(t)
	n.Eventually("a new socket answers from the cache", func() bool {
		client := agentapi.NewClient(n.Path("run"))
		defer client.Close()
		got, err := client.Pod(ref)
		return err == nil && got.Metadata.Annotations[sidecar.Status] == "{}"
	})
	resume()

	client := agentapi.NewClient(n.Path("run"))
	defer client.Close()
	n.Must(client.Report(agentapi.Report{Pod: ref, Result: agentapi.Captured, Reason: "why", Step: agentapi.StepAgent, Duration: 3 * time.Millisecond}))
	a.WaitLog(fmt.Sprintf("msg=captured scope=cni-plugin pod=%s reason=why lookup=agent duration=3ms", ref))
	a.WaitMetric(`istio_cni_plugin_adds_total{result="captured",step="agent"}`, 1)
	a.WaitMetric(`istio_cni_plugin_add_duration_seconds_sum{result="captured",step="agent"}`, 0.003)

	if _, err := client.Locate(ref); err == nil || !strings.Contains(err.Error(), "repair.repairPods=true") {
		t.Errorf("locate without the node's /proc: %v", err)
	}
	process := testagent.NewProc(t, n.Path("proc")).Add(testagent.PodCgroup(pod.UID), testagent.NewNetns(t))
	if got, err := client.Locate(agentapi.PodRef{Namespace: pod.Namespace, Name: pod.Name}); err != nil || got.Netns != process+"/ns/net" {
		t.Errorf("locate: got %q, %v", got.Netns, err)
	}
}

func TestABadSettingExits1AndChangesNothing(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	for _, word := range []string{"AMBIENT_ENABLED=true", "--no-such-flag", "--log_output_level=loud", "instal"} {
		cmd := n.Command(word)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !strings.HasPrefix(string(out), "install-cni: ") || n.Read("bin/istio-cni") != "" {
			t.Errorf("%s: %v\n%s", word, cmd.ProcessState, out)
		}
	}
}

func TestKubernetesTypesAreNotLinked(t *testing.T) {
	deps, err := exec.Command("go", "list", "-deps", "../../cmd/install-cni").Output()
	if err != nil || strings.Contains(string(deps), "k8s.io/client-go") || strings.Contains(string(deps), "k8s.io/api/") {
		t.Errorf("they would cost every node more memory than the rest of the agent (%v):\n%s", err, deps)
	}
}
