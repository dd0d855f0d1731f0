package kubectlcmd

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// exampleNode is a node of the cluster that the manual's examples are from. It has a real agent, and one mesh
// pod in a real network namespace.
type exampleNode struct {
	*testagent.Agent
	// settings are the agent's variables, which a command under kubectl exec has too.
	settings []string
	pod      *testnet.Fixture
}

func (c *cluster) addExampleNode(name, podName string) *exampleNode {
	c.addNode(name, corev1.ConditionTrue)
	c.addAgent(name)
	node := testagent.NewNode(c, c.Server)
	plugin, err := os.ReadFile(testenv.Build(c, "istio-cni"))
	c.must(err)
	node.Write("image/istio-cni", string(plugin))
	proc := testagent.NewProc(c, node.Path("proc"))
	node.Write("proc/1/root/usr/sbin/iptables-nft-restore", "")
	// doctor tries the legacy flavour only where the kernel has loaded it, which other tests may or may not have caused.
	proc.Host.Run("iptables-legacy -t nat -S")

	// No runtime calls the plugin, so repair writes the pod's rules, on the backend that the plugin would choose.
	n := &exampleNode{
		settings: []string{"NODE_NAME=" + name, "REPAIR_REPAIR_PODS=true", "CAPTURE_BACKEND=iptables"},
		pod:      testnet.NewFixture(c, capture.IPv4),
	}
	pod := node.Create(shopPod(node, podName, name, "5432"))
	proc.Add(testagent.PodCgroup(pod.UID), testagent.NetnsAt(c, n.pod.Pod.Path))
	n.Agent = node.Start(n.settings...).WaitReady()
	n.WaitMetric(`istio_cni_mesh_pods{state="captured"}`, 1)
	n.SetStatus(pod, testagent.Running())
	return n
}

func shopPod(node *testagent.Node, name, nodeName, excludedPorts string) *corev1.Pod {
	pod := node.MeshPod(name)
	pod.Namespace, pod.Spec.NodeName = "shop", nodeName
	pod.Annotations["traffic.sidecar.istio.io/excludeOutboundPorts"] = excludedPorts
	return pod
}

// command is one of the image's programs, as kubectl exec would run it in the agent's pod.
func (n *exampleNode) command(t testing.TB, line string) *exec.Cmd {
	words := strings.Fields(line)
	agent := n.Command(slices.Concat(n.settings, []string{"HEALTH_PORT=" + strconv.Itoa(n.HealthPort)})...)
	cmd := exec.Command(testenv.Build(t, words[0]), words[1:]...)
	cmd.Env = agent.Env
	return cmd
}

// transcript collects commands and their output, in the form that the manual shows them.
type transcript struct {
	*cluster
	nodes map[string]*exampleNode
	text  strings.Builder
}

// inAgent records a command that is run in the pod of a node's agent.
func (tr *transcript) inAgent(node, line string, wantCode int) {
	tr.Helper()
	cmd := tr.nodes[node].command(tr, line)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != wantCode {
		tr.Fatalf("%s: want exit %d, got %v:\n%s", line, wantCode, err, out)
	}
	fmt.Fprintf(&tr.text, "$ %s\n%s", line, out)
}

// plugin records commands of the kubectl plugin, each of which runs agentCommand on the nodes. There is no
// kubelet to pass that on, so it is run here, and playAgents delivers what it printed.
func (tr *transcript) plugin(agentCommand string, wantCode int, lines ...string) {
	tr.Helper()
	reports := map[string]*json.RawMessage{}
	for name, node := range tr.nodes {
		out, err := node.command(tr, agentCommand).Output()
		if !json.Valid(out) {
			tr.Fatalf("%s on %s: %v:\n%s", agentCommand, name, err, out)
		}
		reports[name] = new(json.RawMessage(out))
	}
	playAgents(tr.cluster, 0, func(node string) *json.RawMessage { return reports[node] })
	for _, line := range lines {
		got := tr.run(strings.Fields(line)...).want(wantCode)
		fmt.Fprintf(&tr.text, "$ kubectl istio-cni %s\n%s%s", line, got.stdout, got.stderr)
	}
}

// test/docs holds the manual's examples of status, doctor and inspect to this test's golden file.
func TestTheOutputThatTheManualShows(t *testing.T) {
	testenv.Root(t)
	c := newCluster(t)
	c.sh(installOurs)
	c.Namespace(t, "shop")
	t.Cleanup(func() { c.deleteAll("/api/v1/namespaces/shop/{pods,events}") })
	first, second := c.addExampleNode("node", "web-0"), c.addExampleNode("node-2", "cart-0")
	tr := &transcript{cluster: c, nodes: map[string]*exampleNode{"node": first, "node-2": second}}

	tr.plugin("install-cni status", 0, "status", "status --wait 2m", "status node-2 --wait 2m")
	tr.plugin("install-cni doctor -o json", 0, "doctor")
	// These three connections show in inspect's counters.
	first.pod.WantCaptured(true)
	var database testnet.Servers
	defer database.Close()
	c.must(database.Serve(first.pod.Peer, "database", 5432))
	first.pod.Send(first.pod.Out(capture.IPv4, 5432))
	tr.inAgent("node", "istio-iptables inspect shop/web-0", 0)

	// One pod loses its outbound capture, and another cannot start.
	second.pod.Run("", "iptables-nft", "-t", "nat", "-F", "OUTPUT")
	first.Create(shopPod(first.Node, "db-0", "node", "mysql"))
	tr.plugin("install-cni status", exitFault, "status")
	tr.inAgent("node-2", "install-cni doctor", 1)
	tr.inAgent("node-2", "istio-iptables inspect shop/cart-0", 1)

	testenv.Golden(t, "testdata/manual.txt", []byte(tr.text.String()))
}
