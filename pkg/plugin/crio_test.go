package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cri-o/ocicni/pkg/ocicni"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// primaryPlugin stands for the primary CNI. A pod's Fixture has given it its network already.
const primaryPlugin = `#!/bin/sh
case $CNI_COMMAND in
VERSION) echo '{"cniVersion":"1.0.0","supportedVersions":["1.0.0"]}' ;;
ADD) echo '{"cniVersion":"1.0.0","ips":[{"address":"192.0.2.2/26"}]}' ;;
esac
`

// crio is a node on which the real agent has installed the real plugin, and CRI-O's own library, ocicni,
// calls it. The methods make the calls that CRI-O's server/sandbox_network.go does.
type crio struct {
	*testagent.Node
	t     *testing.T
	api   *testkube.Proxy
	agent *testagent.Agent
	cni   ocicni.CNIPlugin
	pods  int
}

// newCRIO makes the node's files, and starts nothing.
func newCRIO(t *testing.T, rules ...rbacv1.PolicyRule) *crio {
	t.Helper()
	testenv.Root(t)
	testenv.Program(t, "nsenter") // ocicni insists on it
	logrus.SetOutput(io.Discard)
	n := &crio{Node: testagent.NewNode(t, testkube.Shared(t), rules...), t: t}
	n.api = n.UseProxy()
	n.Write("bin/ptp", primaryPlugin)
	plugin, err := os.ReadFile(testenv.Build(t, "istio-cni"))
	n.Must(err)
	n.Write("image/istio-cni", string(plugin))
	return n
}

// start starts the agent and then the runtime. words are as for testagent's Command.
func (n *crio) start(words ...string) *crio {
	n.t.Helper()
	n.agent = n.Start(append([]string{"REPAIR_ENABLED=false"}, words...)...).WaitReady()
	n.agent.WaitLog("listed the node's pods")
	n.restart()
	return n
}

// restart replaces the runtime with one that knows only what is on disk.
func (n *crio) restart() {
	n.t.Helper()
	cni, err := ocicni.InitCNINoInotify("", n.Path("net.d"), n.Path("cache"), n.Path("bin"))
	n.Must(err)
	n.t.Cleanup(func() { _ = cni.Shutdown() }) // it never fails
	n.cni = cni
}

// sandbox is a pod with its network namespace.
type sandbox struct {
	*testnet.Fixture
	pod *corev1.Pod
	// sent are the annotations that the runtime sends, or nil if it sends none, as behind Multus.
	sent map[string]string
}

type podEdit = func(*corev1.Pod)

func annotated(key, value string) podEdit {
	return func(p *corev1.Pod) { p.Annotations[key] = value }
}

func labelled(key, value string) podEdit { return func(p *corev1.Pod) { p.Labels[key] = value } }

// create makes a mesh pod and its namespace.
func (n *crio) create(edits ...podEdit) *sandbox {
	n.t.Helper()
	return n.createWith([]capture.Family{capture.IPv4}, edits...)
}

func (n *crio) createWith(families []capture.Family, edits ...podEdit) *sandbox {
	n.t.Helper()
	n.pods++
	pod := n.MeshPod(fmt.Sprint("web-", n.pods))
	for _, edit := range edits {
		edit(pod)
	}
	s := &sandbox{pod: n.Create(pod), Fixture: testnet.NewFixture(n.t, families...)}
	s.kubeletSees()
	return s
}

// kubeletSees makes the runtime's annotations those that the pod has now.
func (s *sandbox) kubeletSees() {
	s.sent = map[string]string{"kubernetes.io/config.source": "api"}
	maps.Copy(s.sent, s.pod.Annotations)
}

// edit applies a merge patch to the pod's metadata. The runtime is not told.
func (n *crio) edit(s *sandbox, format string, args ...any) {
	n.t.Helper()
	patch := fmt.Appendf(nil, `{"metadata":{`+format+`}}`, args...)
	var err error
	s.pod, err = n.Server.Client.CoreV1().Pods(n.Name).Patch(n.t.Context(), s.pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	n.Must(err)
}

func (n *crio) network(s *sandbox) ocicni.PodNetwork {
	network := ocicni.PodNetwork{Name: s.pod.Name, Namespace: s.pod.Namespace, UID: string(s.pod.UID), ID: "sandbox" + string(s.pod.UID), NetNS: s.Pod.Path}
	if s.sent != nil {
		network.RuntimeConfig = map[string]ocicni.RuntimeConfig{n.cni.GetDefaultNetworkName(): {PodAnnotations: &s.sent}}
	}
	return network
}

// trySetUp is an ADD and then a CHECK.
func (n *crio) trySetUp(s *sandbox) error {
	if _, err := n.cni.SetUpPodWithContext(n.t.Context(), n.network(s)); err != nil {
		return err
	}
	return n.check(s)
}

func (n *crio) setUp(s *sandbox) *sandbox {
	n.t.Helper()
	n.Must(n.trySetUp(s))
	return s
}

// check is how CRI-O gets a pod's address. After a restart it has the pod recreated if that fails.
func (n *crio) check(s *sandbox) error {
	// This is shorter than the lookup of an ADD, so a CHECK that waits as long as that does fails.
	ctx, cancel := context.WithTimeout(n.t.Context(), netconf.DefaultLookupTimeout-time.Second)
	defer cancel()
	results, err := n.cni.GetPodNetworkStatusWithContext(ctx, n.network(s))
	if err == nil && (len(results) != 1 || !strings.Contains(fmt.Sprint(results[0].Result), "192.0.2.2")) {
		return errors.New("the pod's address was not restored")
	}
	return err
}

func (n *crio) wantKept(what string, s *sandbox) {
	n.t.Helper()
	if err := n.check(s); err != nil {
		n.t.Errorf("%s: %v", what, err)
	}
}

func (n *crio) wantLost(what string, s *sandbox, flows string) {
	n.t.Helper()
	if err := n.check(s); err == nil || !strings.Contains(err.Error(), "("+flows+")") || !strings.Contains(err.Error(), "istio-iptables inspect") {
		n.t.Errorf("%s: got %v, want the loss of %s", what, err, flows)
	}
}

func (n *crio) hangAgent() { n.Must(n.agent.Process.Signal(syscall.SIGSTOP)) }

// hang leaves the requests that it selects unanswered, from now on.
func (n *crio) hang(selects func(*http.Request) bool) {
	n.api.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		if !selects(r) {
			return false
		}
		<-r.Context().Done()
		return true
	})
}

// lookups counts the requests to the API server for this pod.
func (n *crio) lookups(s *sandbox) (count int) {
	for _, r := range n.api.Requests() {
		if strings.HasSuffix(r.Path, "/pods/"+s.pod.Name) {
			count++
		}
	}
	return count
}

// run runs shell commands in the pod.
func (s *sandbox) run(script string) { s.Run("", "sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; "+script) }

// withoutNote makes the pod one that an earlier release's plugin added.
func (s *sandbox) withoutNote() *sandbox {
	s.run("ip link set lo alias ''")
	return s
}
