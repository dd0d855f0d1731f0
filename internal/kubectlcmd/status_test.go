package kubectlcmd

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"

	"github.com/mesh-capture/istio-cni/internal/cni/nodereport"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/diagnosis"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

const installOurs = "helm template istio-cni deployments/charts/istio-cni -n istio-system | kubectl apply -f -"

// addAgent gives a node the DaemonSet's pod, named as the node is, and running unless it is waiting for some reason.
func (c *cluster) addAgent(node string, waiting ...string) {
	set, err := c.Client.AppsV1().DaemonSets("istio-system").Get(c.Context(), "istio-cni-node", metav1.GetOptions{})
	c.must(err)
	pod := &corev1.Pod{ObjectMeta: set.Spec.Template.ObjectMeta, Spec: set.Spec.Template.Spec}
	pod.Name, pod.Namespace, pod.Spec.NodeName = node, set.Namespace, node
	pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(set, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))}
	status := corev1.ContainerStatus{Name: "install-cni", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}
	for _, reason := range waiting {
		status.Ready, status.State = false, corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}}
	}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{status}
	c.addPod(pod)
}

// addFleet adds nodes named n0000 and up, each with an agent.
func (c *cluster) addFleet(size int) {
	c.sh(installOurs)
	var workers errgroup.Group
	workers.SetLimit(16)
	for i := range size {
		workers.Go(func() error {
			c.addNode(fmt.Sprintf("n%04d", i), corev1.ConditionTrue)
			c.addAgent(fmt.Sprintf("n%04d", i))
			return nil
		})
	}
	c.must(workers.Wait())
}

// playAgents answers each exec in the kubelet's place, since no machine can run a large cluster's. An agent whose
// report is nil hangs. It returns the greatest number of requests that were in flight at once.
func playAgents[Report any](c *cluster, delay time.Duration, report func(node string) *Report) (peak func() int) {
	var mu sync.Mutex
	var now, most int
	count := func(change int) int {
		mu.Lock()
		defer mu.Unlock()
		now += change
		most = max(most, now)
		return most
	}
	proxy := c.Proxy(c)
	proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		if path.Base(r.URL.Path) != "exec" {
			return false
		}
		conn, err := (&websocket.Upgrader{Subprotocols: []string{remotecommand.StreamProtocolV5Name}}).Upgrade(w, r, nil)
		if err != nil {
			return true
		}
		defer conn.Close()
		if answer := report(path.Base(path.Dir(r.URL.Path))); answer != nil {
			count(1)
			time.Sleep(delay)
			count(-1)
			text, _ := json.Marshal(answer)
			// A client that has gone cannot be told.
			_ = conn.WriteMessage(websocket.BinaryMessage, append([]byte{remotecommand.StreamStdOut}, text...))
			_ = conn.WriteMessage(websocket.BinaryMessage, append([]byte{remotecommand.StreamErr}, `{"status":"Success"}`...))
			_ = conn.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""))
		}
		for err == nil {
			_, _, err = conn.ReadMessage()
		}
		return true
	})
	c.Grant(c, "default", "admin", rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"*"}, Verbs: []string{"*"}})
	c.flags = append(c.flags[:2], "--kubeconfig", c.KubeconfigFor(c, c.Token(c, "default", "admin")), "--server", proxy.URL, "--certificate-authority", c.write("ca.crt", string(proxy.CA)))
	testkube.Eventually(c, "the role counts", func() bool { return !strings.Contains(c.run("status", "none").stderr, "forbidden") })
	return func() int { return count(0) }
}

func healthyNode(node string) *nodereport.Node {
	report := &nodereport.Node{Node: node, Version: "0.2.0", Ready: true, Backend: "nftables"}
	for i := range 30 {
		report.Pods = append(report.Pods, nodereport.Pod{Namespace: "default", Name: fmt.Sprint(node, "-", i), State: nodereport.Captured})
	}
	return report
}

func TestManyNodesAreAskedAFewAtATime(t *testing.T) {
	c := newCluster(t)
	c.addFleet(40)
	peak := playAgents(c, 50*time.Millisecond, func(node string) *nodereport.Node {
		if node == "n0007" {
			return nil
		}
		return healthyNode(node)
	})
	c.run("status", "--concurrency", "4", "--node-timeout", "5s").want(exitUnchecked,
		`^n0039 +healthy +0.2.0 +true +nftables +30/30$`, `^SKIP +not-checked +it did not answer within 5s\n.*\n +on 1 node: n0007$`, `^40 nodes: 39 healthy, 0 faulty, 1 not checked`)
	if got := peak(); got > 4 {
		t.Errorf("%d nodes were asked at once", got)
	}
	c.run("status", "node/n0001", "n0002").want(0, `^2 nodes: 2 healthy`, `^Pods: 60 captured`)
	c.run("status", "n0001", "n002").want(exitError, `there is no node "n002"; did you mean n00`)

	playAgents(c, 0, func(node string) *nodereport.Report {
		report := &nodereport.Report{Node: node, Version: "0.2.0", OK: true}
		if strings.HasPrefix(node, "n001") || strings.HasPrefix(node, "n002") {
			report.Add("entry", nodereport.Check{Status: nodereport.Fail, Detail: "it is \x1b[2Jmissing", Remedy: "restart"})
		}
		report.Add("pods", nodereport.Check{Status: nodereport.Warn, Detail: "default/" + node + " skips the proxy", Remedy: "set a value"})
		return report
	})
	c.run("doctor").want(exitFault, `on 20 nodes: n0010, .* n0019 and 10 more$`, `node: n0009\n +and 30 more with this remedy.*\n\n`, `^40 nodes: 20 healthy, 20 faulty`).lacks("\x1b")
	if findings := decode[diagnosis.Report](c.run("doctor", "-o", "json").want(exitFault)).Findings; len(findings) != 41 || len(findings[0].Nodes) != 20 {
		t.Errorf("the findings are %+v", findings)
	}
}

// Each agent takes half a second to answer, and has 30 mesh pods.
func BenchmarkStatusOf5000Nodes(b *testing.B) {
	c := newCluster(b)
	c.addFleet(5000)
	playAgents(c, 500*time.Millisecond, healthyNode)
	for b.Loop() {
		c.run("status").want(0, `^5000 nodes: 5000 healthy`, `^Pods: 150000 captured`)
	}
}

func TestNodesWhoseAgentsCannotBeAsked(t *testing.T) {
	c := newCluster(t)
	c.run("status").want(exitError, "^error: this cluster has no DaemonSet istio-cni-node; kubectl istio-cni precheck")
	c.sh(strings.Replace(installOurs, "|", "--set-json 'tolerations=[]' |", 1))
	for _, name := range []string{"bare", "crashing"} {
		c.addNode(name, corev1.ConditionTrue)
	}
	c.addNode("silent", corev1.ConditionUnknown)
	c.addNode("tainted", corev1.ConditionTrue, "gpu:NoSchedule")
	c.addAgent("crashing", "CrashLoopBackOff")
	c.addAgent("silent")

	running := meshPod("web", "bare")
	running.Status.PodIP = "192.0.2.2"
	c.addPod(running)
	waiting := c.addPod(meshPod("new", "crashing"))
	_, err := c.Client.CoreV1().Events("default").Create(t.Context(), &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: "new"}, Reason: "FailedCreatePodSandBox", Source: corev1.EventSource{Host: "crashing"},
		InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: "new", UID: waiting.UID},
		Message:        `failed to setup network for sandbox "1f": plugin type="istio-cni" name="istio-cni" failed (add): istio-cni: pod default/new: the token was rejected`,
	}, metav1.CreateOptions{})
	c.must(err)

	nodes := []string{`^FAIL +agent +it has no agent\n.*\n +on 1 node: bare$`, `^FAIL +agent +its agent is not running: its container is in CrashLoopBackOff`,
		`^SKIP +not-checked +its kubelet has stopped reporting`, `^4 nodes: 0 healthy, 2 faulty, 1 not checked, 1 not meant to have an agent`}
	c.run("doctor").want(exitFault, nodes...)
	c.run("status").want(exitFault, append(nodes, `^default +web +bare +uncaptured +its node has no agent`, `^default +new +crashing +refused +the token was rejected$`)...)
	c.run("inspect", "web").want(exitError, "^error: node bare: it has no agent")
	c.run("inspect", "wbe").want(exitError, `^error: namespace default has no pod "wbe"`)
}

func TestAmbientPodsOnANodeThatIsLeftOutAreUncaptured(t *testing.T) {
	c := newCluster(t)
	c.sh(strings.Replace(installOurs, "|", "--set profile=ambient,cni.nodeSelector.pool=mesh --no-hooks --kube-version 1.29.0 |", 1))
	c.addNode("other", corev1.ConditionTrue)
	pod := meshPod("web", "other")
	pod.Annotations, pod.Spec.Containers, pod.Status.PodIP = nil, pod.Spec.Containers[:1], "192.0.2.2"
	c.addPod(pod)
	c.run("status").want(0, `^other +no-agent`)

	c.sh("kubectl label namespace default istio.io/dataplane-mode=ambient")
	c.run("status", "--wait", "1ms").want(exitFault, `^default +web +other +uncaptured +its node has no agent`, "because the chart's nodeSelector leaves it out")
	ended := make(chan outcome)
	go func() { ended <- c.run("status", "--wait", "2m") }()
	c.sh("kubectl label namespace default istio.io/dataplane-mode-")
	(<-ended).want(0)
}

func TestIstiosAgentsAreNotCountedAsHealthy(t *testing.T) {
	c := newCluster(t)
	c.sh(istiosManifest + "apply -f -")
	c.addNode("a", corev1.ConditionTrue)
	c.addAgent("a")
	c.run("status").want(exitUnchecked, `^SKIP +not-checked +it runs Istio's agent`)
}

func TestTheCallersOwnRightsApply(t *testing.T) {
	c := newCluster(t)
	for _, command := range []string{"status", "doctor", "precheck", "inspect web", "explain web"} {
		c.run(append(strings.Fields(command), "--as", "nobody")...).want(exitError, `User "nobody" cannot .*docs/reference/kubectl.md lists`)
	}
}

func TestBadArguments(t *testing.T) {
	c := newCluster(t)
	for args, want := range map[string]string{
		"status -o yaml":           "use text or json",
		"status --concurrency 0":   "give a number from 1 to 500",
		"doctor --node-timeout 0s": "is not positive",
		"doctor a -l pool=a":       "give only one of the two",
		"status -l pool=a=b":       "write it like pool=web",
		"explain":                  "explain takes one pod",
		"precheck --set a":         "write it as for helm",
		"precheck -f missing.yaml": "missing.yaml",
		"precheck -f " + c.write("iop.yaml", "{apiVersion: install.istio.io/v1alpha1, kind: IstioOperator}"): "and not the chart's values",
		"stauts": "Did you mean",
	} {
		c.run(strings.Fields(args)...).want(exitError, "(?s)^error: .*"+want)
	}
}
