//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
	"github.com/mesh-capture/istio-cni/internal/testutil/testrelease"
)

// build is the last release or the working tree. The two can report the same version, so tests tell
// them apart by the bytes of their programs.
type build struct {
	name    string
	program func(name string) (path string)
}

// loadBothBuilds puts the agent's image of each build on the node.
func loadBothBuilds(t *testing.T, n *testnode.Node) (artifacts testrelease.Artifacts, release, tree build) {
	t.Helper()
	artifacts = testrelease.Build(t)
	n.LoadArchive(t, artifacts.ImageArchive("install-cni"))
	n.LoadCNIImage(t)
	release = build{"the last release", artifacts.Program}
	tree = build{"the working tree", func(name string) string { return testenv.Build(t, name) }}
	for _, name := range []string{"install-cni", "istio-cni", "istio-operator"} {
		if digest(t, release.program(name)) == digest(t, tree.program(name)) {
			t.Fatalf("%s is the same file in both builds, so the test could not tell which is in use", name)
		}
	}
	return artifacts, release, tree
}

func digest(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("%x", sha256.Sum256(content))
}

// expectRuns checks that a container's process is this build's program.
func (b build) expectRuns(t *testing.T, n *testnode.Node, pod *corev1.Pod, program string) {
	t.Helper()
	// The charts name each container after its program.
	running, _, _ := strings.Cut(n.Run(t, "sha256sum", "/proc/"+n.PID(t, pod, program)+"/exe"), " ")
	if running != digest(t, b.program(program)) {
		t.Fatalf("pod %s does not run the %s of %s; its image is %s", pod.Name, program, b.name, pod.Spec.Containers[0].Image)
	}
}

// expectOnNode waits for the rollout, checks that the agent and the plugin are this build's, and returns the agent.
func (b build) expectOnNode(t *testing.T, n *testnode.Node) *corev1.Pod {
	t.Helper()
	agent := n.WaitForAgent(t)
	b.expectRuns(t, n, agent, "install-cni")
	if digest(t, filepath.Join(n.BinDir, "istio-cni")) != digest(t, b.program("istio-cni")) {
		t.Fatalf("the plugin on the node is not that of %s", b.name)
	}
	return agent
}

// residents are mesh pods that one build captured, and that keep running under every later one.
type residents struct {
	n     *testnode.Node
	pods  []*corev1.Pod
	rules map[string]string // by pod name, with the handles that would show a rewrite
}

// add starts a resident, and checks that the plugin captured it and told this agent.
// The pod has settings beyond the defaults, so that more of the rules are compared.
func (r *residents) add(t *testing.T, agent *corev1.Pod, name string) *corev1.Pod {
	t.Helper()
	pod := operatorPod(name)
	pod.Annotations["traffic.sidecar.istio.io/excludeInboundPorts"] = "9090"
	pod.Annotations["traffic.sidecar.istio.io/excludeOutboundPorts"] = "1,2,3,4,5,9090"
	pod.Annotations["traffic.sidecar.istio.io/excludeOutboundIPRanges"] = "203.0.113.0/24,2001:db8:3::/48"
	pod = r.n.StartPod(t, pod)
	if !r.n.StartedCaptured(t, pod) {
		t.Errorf("the first connection of pod %s went past its proxy", name)
	}
	waitForLog(t, r.n, agent, "cni-plugin", "default/"+name+" ", "captured")
	if r.rules == nil {
		r.rules = map[string]string{}
	}
	r.pods, r.rules[name] = append(r.pods, pod), rulesIn(t, r.n, pod)
	return pod
}

// expectUndisturbed checks that each resident is captured, by the very rules that it started with.
func (r *residents) expectUndisturbed(t *testing.T) {
	t.Helper()
	for _, pod := range r.pods {
		r.n.ExpectCaptured(t, pod, testnode.IPv4, testnode.IPv6)
		if got := r.n.Outbound(t, pod, "udp", testnode.IP4+":53"); got != testnode.ProxyDNS {
			t.Errorf("a DNS query of pod %s reached %q, want %q", pod.Name, got, testnode.ProxyDNS)
		}
		if now := rulesIn(t, r.n, pod); now != r.rules[pod.Name] {
			t.Errorf("the rules of pod %s changed from\n%s\nto\n%s", pod.Name, r.rules[pod.Name], now)
		}
	}
}

// expectAcceptedBy checks that an agent takes each resident's rules for the right ones, whichever build
// wrote them, and has had to repair no pod.
func (r *residents) expectAcceptedBy(t *testing.T, agent *corev1.Pod) {
	t.Helper()
	for _, pod := range r.pods {
		if result := r.n.Exec(agent, "install-cni", "istio-iptables", "inspect", pod.Namespace+"/"+pod.Name); result.Code != 0 {
			t.Errorf("inspect does not accept the rules of pod %s: %v", pod.Name, result)
		}
	}
	var metrics map[string]float64
	testnode.Eventually(t, "the agent to count the running pods as captured", func() error {
		metrics = r.n.Metrics(t)
		captured, uncaptured := metrics[`istio_cni_mesh_pods{state="captured"}`], metrics[`istio_cni_mesh_pods{state="uncaptured"}`]
		if captured < float64(len(r.pods)) || uncaptured > 0 {
			return fmt.Errorf("it counts %v captured and %v uncaptured", captured, uncaptured)
		}
		return nil
	})
	const repairs = `istio_cni_repair_pods_repaired_total{result="success",type="repair"}`
	if count, served := metrics[repairs]; !served || count > 0 {
		t.Errorf("%s is %v (served: %v), want 0: the plugin must have missed a pod", repairs, count, served)
	}
}
