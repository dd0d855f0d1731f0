package taint_test

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/agent/taint"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

const (
	on      = "STARTUP_TAINT=" + taint.DefaultKey
	ours    = taint.DefaultKey + ":NoSchedule"
	other   = "dedicated=db:NoSchedule"
	primary = "net.d/10-primary.conflist"
)

// node has a Node object, and an agent's account that may watch it.
type node struct {
	*testagent.Node
	t *testing.T
}

func newNode(t *testing.T, taints ...string) node {
	t.Parallel()
	n := node{testagent.NewNode(t, testkube.Shared(t), testagent.Rule("", "nodes", "watch", "list"), testagent.WatchDaemonSet()), t}
	n.CreateDaemonSet()
	n.setTaints(taints...)
	return n
}

func (n node) allowPatch() { n.Grant(testagent.Rule("", "nodes", "patch")) }

func (n node) setTaints(taints ...string) {
	nodes := n.Server.Client.CoreV1().Nodes()
	object, err := nodes.Get(n.t.Context(), n.Name, metav1.GetOptions{})
	if err == nil {
		object.Spec.Taints = testkube.NewNode(n.Name, taints...).Spec.Taints
		_, err = nodes.Update(n.t.Context(), object, metav1.UpdateOptions{})
	}
	if err != nil {
		n.t.Error(err) // not Fatal, since a proxy's goroutine calls this too
	}
}

func (n node) awaitTaints(want ...string) {
	n.t.Helper()
	n.Eventually(fmt.Sprint("the taints are ", want), func() bool { return n.Server.Taints(n.t, n.Name) == strings.Join(want, " ") })
}

// keepsTaints gives a wrong removal many times the time that a right one takes.
func (n node) keepsTaints(want ...string) {
	n.t.Helper()
	time.Sleep(500 * time.Millisecond)
	if got := n.Server.Taints(n.t, n.Name); got != strings.Join(want, " ") {
		n.t.Fatalf("the taints are %q, want %q", got, want)
	}
}

func TestTheTaintGoesOnlyWhileThePluginIsInstalled(t *testing.T) {
	n := newNode(t, ours, other, taint.DefaultKey+"=x:NoExecute")
	n.allowPatch()
	n.Must(os.Remove(n.Path(primary)))
	a := n.Start(on)
	a.WaitLog("not ready")
	n.keepsTaints(ours, other, taint.DefaultKey+"=x:NoExecute")

	n.Write(primary, testagent.Primary)
	n.awaitTaints(other)
	n.setTaints(other, ours)
	n.awaitTaints(other)

	n.Must(os.Remove(n.Path(primary)))
	a.WaitMetric("istio_cni_install_ready", 0)
	n.setTaints(ours)
	n.keepsTaints(ours)
}

func TestAnAgentWithTheTaintOffLeavesItAndSoDoesOneThatWaitsForTheNode(t *testing.T) {
	n := newNode(t, ours)
	n.allowPatch()
	first := n.Start().WaitReady()
	n.Start(on).WaitLog("waiting for another agent")
	n.keepsTaints(ours)
	first.Stop()
	n.awaitTaints()
}

func TestAnotherWritersChangeIsKept(t *testing.T) {
	const added = "added:NoExecute"
	for name, tc := range map[string]struct{ meanwhile, want []string }{
		"one is added before ours": {[]string{other, added, ours, "last:NoSchedule"}, []string{other, added, "last:NoSchedule"}},
		"one is added after ours":  {[]string{other, ours, "last:NoSchedule", added}, []string{other, "last:NoSchedule", added}},
		"one is removed":           {[]string{ours, "last:NoSchedule"}, []string{"last:NoSchedule"}},
		"ours is removed":          {[]string{other, "last:NoSchedule"}, []string{other, "last:NoSchedule"}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, other, ours, "last:NoSchedule")
			n.allowPatch()
			var patches atomic.Int32
			n.UseProxy().SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
				if r.Method == http.MethodPatch && patches.Add(1) == 1 {
					n.setTaints(tc.meanwhile...)
				}
				return false
			})
			n.Start(on)
			n.awaitTaints(tc.want...)
			n.keepsTaints(tc.want...)
		})
	}
}

func TestARefusalIsExplainedAndRetriedAndThenTheAgentIsIdle(t *testing.T) {
	n := newNode(t, ours)
	proxy := n.UseProxy()
	a := n.Start(on)
	a.WaitLog("startupTaint.enabled=true")
	n.allowPatch()
	a.WaitLog("removed the start-up taint")

	aboutTheNode := func() int {
		return len(slices.DeleteFunc(proxy.Requests(), func(r testkube.Request) bool { return !strings.Contains(r.Path, "/nodes/") }))
	}
	before := aboutTheNode()
	n.setTaints(other)
	n.keepsTaints(other)
	if after := aboutTheNode(); after != before {
		t.Errorf("%d requests about a node without the taint", after-before)
	}
}

func TestAnAgentThatNeverInstalledFreesItsNodeOnlyIfItLeavesForGood(t *testing.T) {
	n := newNode(t, ours, other)
	n.allowPatch()
	n.Must(os.Remove(n.Path(primary)))
	start := func() *testagent.Agent {
		a := n.Start(on, "--log_output_level=all:debug")
		a.WaitLog("watching DaemonSet")
		n.keepsTaints(ours, other)
		return a
	}
	start().Stop()
	a := start()
	_, err := n.Server.Client.CoreV1().Nodes().Patch(t.Context(), n.Name, types.MergePatchType, []byte(`{"metadata":{"labels":{"mesh":"off"}}}`), metav1.PatchOptions{})
	n.Must(err)
	a.Stop()
	n.keepsTaints(other)
}

func TestDoctorNamesATaintThatStays(t *testing.T) {
	n := newNode(t, ours)
	a := n.Start(on).WaitReady()
	expect := func(want string, settings ...string) {
		t.Helper()
		out, _ := n.Command(append(settings, "doctor", fmt.Sprint("HEALTH_PORT=", a.HealthPort))...).Output() // it exits 1 if any check fails
		if !strings.Contains(strings.Join(strings.Fields(string(out)), " "), want) {
			t.Errorf("the report lacks %q:\n%s", want, out)
		}
	}
	expect("FAIL startup-taint the taint "+taint.DefaultKey+" keeps pods off this node", on)
	expect("run " + taint.RemoveByHand(n.Name, taint.DefaultKey))
	n.setTaints(other)
	expect("PASS startup-taint", on)
}

func TestBadInputIsRefused(t *testing.T) {
	n := newNode(t)
	for want, words := range map[string][]string{
		"with no value or effect":     {"STARTUP_TAINT=" + ours},
		"belongs to Kubernetes":       {"STARTUP_TAINT=node.kubernetes.io/unschedulable"},
		"name the taint's key":        {"untaint"},
		"--timeout: 0s is not":        {"untaint", on, "--timeout=0"},
		"the API server answered 403": {"untaint", on, "--timeout=1s"},
	} {
		if out, err := n.Command(words...).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%v: got %v and %q, want a failure with %q", words, err, out, want)
		}
	}
}
