//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

const istioChart = "test/e2e/testdata/istio-chart"

func TestImageWorksUnderIstiosChart(t *testing.T) {
	n := newNode(t)
	before := n.NetFiles(t)
	n.InstallChart(t, istioChart, "image="+testnode.CNIImage)
	agent := n.WaitForAgent(t)
	n.ExpectCaptured(t, n.StartPod(t, testnode.MeshPod("mesh")))
	waitForLog(t, n, agent, "cni-plugin", "default/mesh ", "captured")

	// That chart does not let the agent see its DaemonSet, so it cannot tell a restart from an uninstall.
	waitForLog(t, n, agent, "install-cni uninstall")
	expectEntryThroughout := watchEntry(t, n)
	n.Delete(t, agent)
	agent = n.Agent(t)
	waitForLog(t, n, agent, "install-cni uninstall")
	expectEntryThroughout()

	n.Exec(agent, "install-cni", "install-cni", "uninstall").Must(t)
	n.Uninstall(t)
	expectNetFiles(t, n, before)
	if _, err := os.Stat(filepath.Join(n.BinDir, "istio-cni")); err != nil {
		t.Errorf("the runtime needs the plugin to delete the pod that it added: %v", err)
	}
}

func TestUpgradeFromIstiosChartTakesOverInPlace(t *testing.T) {
	n := newNode(t)
	before := n.NetFiles(t)
	n.LoadCNIImage(t)
	// Client-side, as Helm 3 made most existing releases.
	n.Helm(t, "install", testnode.Release, istioChart, "--create-namespace", "--server-side=false", "--set", "image="+testnode.CNIImage)
	old := n.WaitForAgent(t)
	pod := n.StartPod(t, testnode.MeshPod("before"))
	rules := rulesIn(t, n, pod)
	identities := func() string {
		return n.Kubectl(t, "get", "-n", testnode.Namespace, "-o", "jsonpath={.items[*].metadata.uid}",
			"daemonset/istio-cni-node", "serviceaccount/istio-cni", "configmap/istio-cni-config",
			"clusterrole/istio-cni", "clusterrolebinding/istio-cni", "clusterrole/istio-cni-repair-role", "clusterrolebinding/istio-cni-repair-rolebinding")
	}
	objects := identities()

	expectEntryThroughout := watchEntry(t, n)
	n.Helm(t, "upgrade", testnode.Release, testnode.Chart, "--reuse-values")
	if n.WaitForAgent(t).UID == old.UID {
		t.Fatal("the agent's pod was not replaced")
	}
	expectEntryThroughout()
	if now := identities(); now != objects {
		t.Errorf("objects were recreated:\nbefore %s\nafter  %s", objects, now)
	}
	n.ExpectCaptured(t, n.StartPod(t, testnode.MeshPod("after")))
	n.ExpectCaptured(t, pod)
	if now := rulesIn(t, n, pod); now != rules {
		t.Errorf("a running pod's rules changed from\n%s\nto\n%s", rules, now)
	}

	n.Uninstall(t)
	expectNetFiles(t, n, before)
}
