package plugin

import (
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
)

// newInstalledCRIO is a node whose agent knows its DaemonSet and the version of CRI-O, as under our chart.
func newInstalledCRIO(t *testing.T, version string) *crio {
	n := newCRIO(t, testagent.WatchDaemonSet(), testagent.Rule("", "nodes", "get", "list", "watch"))
	n.CreateDaemonSet()
	patch := `{"status":{"nodeInfo":{"containerRuntimeVersion":"cri-o://` + version + `"}}}`
	_, err := n.Server.Client.CoreV1().Nodes().Patch(t.Context(), n.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
	n.Must(err)
	return n
}

// lifeOfAPod takes a mesh pod through the runtime's calls, on the network of this name.
func (n *crio) lifeOfAPod(network string) {
	n.t.Helper()
	if got := n.cni.GetDefaultNetworkName(); got != network {
		n.t.Fatalf("the runtime chose the network %s, want %s", got, network)
	}
	s := n.setUp(n.create())
	s.WantCaptured(true)
	n.restart()
	n.wantKept("after a restart", s)
	n.Must(n.cni.TearDownPod(n.network(s)))
}

func TestPodsAreCapturedOnTheNetworkThatCRIOChooses(t *testing.T) {
	for name, first := range map[string]struct{ file, text string }{
		"is cut short":             {"05-first.conflist", `{"cniVersion":"1.0.0","name":"first","plugins":[{"ty`},
		"is a list named as .conf": {"05-first.conf", `{"cniVersion":"1.0.0","name":"first","plugins":[{"type":"ptp"}]}`},
		"lacks its programs":       {"05-first.conflist", `{"cniVersion":"1.0.0","name":"first","plugins":[{"type":"absent"}]}`},
	} {
		// The agent edits the file for the first version, and writes a drop-in for the second.
		for _, version := range []string{"1.32.0", "1.35.0"} {
			t.Run("the first file "+name+" on "+version, func(t *testing.T) {
				n := newInstalledCRIO(t, version)
				n.Write("net.d/"+first.file, first.text)
				n.start().lifeOfAPod("primary")
				if edited := n.Read("net.d/10-primary.conflist") != testagent.Primary; edited != (version == "1.32.0") {
					t.Errorf("the primary CNI's file was edited: %v", edited)
				}

				if strings.Contains(first.text, "absent") { // the runtime changes over once they are installed
					n.agent.Stop()
					n.Write("bin/absent", primaryPlugin)
					n.restart()
					n.lifeOfAPod("first")
				}
			})
		}
	}
}

func TestADropInCapturesCRIOsPodsThroughARewriteWithNoAgent(t *testing.T) {
	n := newInstalledCRIO(t, "1.35.0").start()
	n.lifeOfAPod("primary")
	if got := n.Read("net.d/10-primary.conflist"); got != testagent.Primary {
		t.Errorf("the primary CNI's file is now %s", got)
	}

	n.agent.Stop()
	n.Write("net.d/10-primary.conflist", testagent.Primary+"\n")
	n.Must(os.Remove(n.Path("bin/istio-cni"))) // as Istio's agent does when it stops
	n.restart()
	n.lifeOfAPod("primary")

	// libcni caches only the list's own text, and CRI-O checks a pod against that cache.
	s := n.setUp(n.create())
	s.run("nft flush ruleset")
	n.wantKept("CHECK never reaches a drop-in", s)
}
