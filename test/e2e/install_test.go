//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// startAll starts pods side by side, and returns them by name once they are ready.
func startAll(t *testing.T, n *testnode.Node, pods ...*corev1.Pod) map[string]*corev1.Pod {
	t.Helper()
	for _, pod := range pods {
		n.Create(t, pod)
	}
	ready := map[string]*corev1.Pod{}
	for _, pod := range pods {
		ready[pod.Name] = n.WaitReady(t, pod)
	}
	return ready
}

// rulesIn lists a pod's rules on every backend, without counters or dates.
func rulesIn(t *testing.T, n *testnode.Node, pod *corev1.Pod) string {
	t.Helper()
	return n.InNetns(t, pod, "sh", "-ec", `nft --stateless --handle list ruleset; iptables-legacy-save | sed '/^[#:]/d'`).Must(t)
}

func waitForLog(t *testing.T, n *testnode.Node, agent *corev1.Pod, words ...string) {
	t.Helper()
	testnode.Eventually(t, fmt.Sprintf("a line of the agent's with %q", words), func() error {
		log, err := n.Logs(agent, "install-cni")
		for line := range strings.Lines(log) {
			if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) }) {
				return nil
			}
		}
		return errors.Join(err, errors.New(log))
	})
}

func expectNetFiles(t *testing.T, n *testnode.Node, want map[string]testnode.File) {
	t.Helper()
	expectSameFiles(t, want, n.NetFiles(t))
}

func expectSameFiles(t *testing.T, want, got map[string]testnode.File) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the configuration directory is not what it was (-want +got):\n%s", diff)
	}
}

func TestHelmInstallThenUninstall(t *testing.T) {
	n := newNode(t)
	// Keeping another's ownership takes the agent's capabilities as the chart grants them.
	primary := filepath.Join(n.NetDir, testnode.PrimaryFile)
	if err := errors.Join(os.Chown(primary, 1234, 4321), os.Chmod(primary, 0o640)); err != nil {
		t.Fatal(err)
	}
	before := n.NetFiles(t)

	n.Install(t)
	if err := n.CheckEntry(); err != nil {
		t.Fatal(err)
	}
	if got := n.NetFiles(t)[testnode.PrimaryFile]; got.UID != 1234 || got.GID != 4321 || got.Mode != 0o640 {
		t.Errorf("the primary's file is now %d:%d %v", got.UID, got.GID, got.Mode)
	}
	agent := n.Agent(t)
	pods := startAll(t, n,
		testnode.MeshPod("mesh"),
		testnode.NativeSidecar(testnode.MeshPod("native")),
		testnode.WithProxyEnv(testnode.MeshPod("dual-stack"), "ISTIO_DUAL_STACK", "true"),
		testnode.InitPod("init"),
		testnode.PlainPod("plain"))

	for name, verdict := range map[string]string{"mesh": "captured", "native": "captured", "dual-stack": "captured", "init": "skipped"} {
		t.Run("connections of the "+name+" pod arrive at its proxy", func(t *testing.T) {
			if !n.StartedCaptured(t, pods[name]) {
				t.Error("its first connection went past the proxy")
			}
			n.ExpectCaptured(t, pods[name])
			waitForLog(t, n, agent, "cni-plugin", "default/"+name+" ", verdict) // so it was not repair's doing
		})
	}
	t.Run("the dual-stack pod's do over IPv6 too", func(t *testing.T) {
		n.ExpectCaptured(t, pods["dual-stack"], testnode.IPv6)
	})
	t.Run("the plain pod is untouched", func(t *testing.T) {
		n.ExpectUncaptured(t, pods["plain"], testnode.IPv4, testnode.IPv6)
		if rules := rulesIn(t, n, pods["plain"]); rules != "" {
			t.Errorf("it has rules:\n%s", rules)
		}
	})
	t.Run("the metrics say so", func(t *testing.T) {
		metrics := n.Metrics(t)
		for series, want := range map[string]float64{
			`istio_cni_install_ready`:                                          1,
			`istio_cni_plugin_adds_total{result="captured",step="agent"}`:      3,
			`istio_cni_plugin_adds_total{result="skipped",step="annotations"}`: 1,
			// Only the agent can confirm that a pod really has istio-init.
			`istio_cni_plugin_adds_total{result="skipped",step="agent"}`: 1,
		} {
			if metrics[series] != want {
				t.Errorf("%s is %v, want %v", series, metrics[series], want)
			}
		}
	})

	n.Uninstall(t)
	t.Run("uninstalling gives back the same files", func(t *testing.T) { expectNetFiles(t, n, before) })
	t.Run("running pods stay captured", func(t *testing.T) { n.ExpectCaptured(t, pods["mesh"]) })
	t.Run("pods still start and stop, and istio-init works alone", func(t *testing.T) {
		later := startAll(t, n, testnode.PlainPod("later"), testnode.WithProxyEnv(testnode.InitPod("later-init"), "ISTIO_DUAL_STACK", "true"))
		n.ExpectUncaptured(t, later["later"])
		n.ExpectCaptured(t, later["later-init"], testnode.IPv4, testnode.IPv6)
		n.Delete(t, slices.Concat(slices.Collect(maps.Values(pods)), slices.Collect(maps.Values(later)))...)
	})
}

func TestValuesReachTheNode(t *testing.T) {
	n := newNode(t)
	before := n.NetFiles(t)
	// With repair off the agent has only its two file capabilities, and the plugin alone does the capturing.
	n.Install(t, "repair.enabled=false", "backend=nftables")
	first := n.Agent(t)
	pod := n.StartPod(t, testnode.WithProxyEnv(testnode.MeshPod("nftables"), "ISTIO_DUAL_STACK", "true"))
	n.ExpectCaptured(t, pod, testnode.IPv4, testnode.IPv6)
	if rules := rulesIn(t, n, pod); !strings.Contains(rules, "istio-proxy-nat") || strings.Contains(rules, "table ip nat") {
		t.Errorf("with backend=nftables the rules are:\n%s", rules)
	}

	n.Install(t, "repair.enabled=false", "cni.excludeNamespaces={default}")
	if n.Agent(t).UID == first.UID {
		t.Error("a change of settings did not roll the agent's pod")
	}
	n.ExpectUncaptured(t, n.StartPod(t, testnode.SidecarPod("excluded")))

	n.InstallChart(t, testnode.Chart, "repair.enabled=false", "nodeSelector.pool=other")
	n.WaitForNoAgent(t)
	expectNetFiles(t, n, before)

	n.Install(t, "chained=false", "cniConfFileName=istio-cni.conf")
	files := n.NetFiles(t)
	if files[testnode.PrimaryFile] != before[testnode.PrimaryFile] || !strings.Contains(files["istio-cni.conf"].Content, `"istio-cni"`) {
		t.Errorf("standalone, the directory holds %v", files)
	}
	n.Uninstall(t)
	expectNetFiles(t, n, before)
}
