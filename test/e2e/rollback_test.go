//go:build e2e

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
	"github.com/mesh-capture/istio-cni/internal/testutil/testrelease"
)

const istioImage = "localhost/istio/install-cni:1.32.0"

// installIstio installs Istio's CNI suite: the chart that ISTIO_CNI_TEST_ISTIO_CHART names or else the fixture,
// with the programs in the folder ISTIO_CNI_TEST_ISTIO or else stand-ins.
func installIstio(t *testing.T, n *testnode.Node) build {
	t.Helper()
	istio := build{"Istio", func(name string) string {
		if dir := os.Getenv("ISTIO_CNI_TEST_ISTIO"); dir != "" {
			return filepath.Join(dir, name)
		}
		if name == "install-cni" {
			return testenv.Build(t, "./internal/testutil/testnode/istioagent")
		}
		return testrelease.Build(t).Program(name) // which reads Istio's block
	}}
	n.LoadPrograms(t, istioImage, map[string]string{"/bin/install-cni": istio.program("install-cni"), "/opt/cni/bin/istio-cni": istio.program("istio-cni")})
	n.InstallChart(t, cmp.Or(os.Getenv("ISTIO_CNI_TEST_ISTIO_CHART"), istioChart), "image="+istioImage)
	istio.expectOnNode(t, n)
	return istio
}

func TestRollbackToIstio(t *testing.T) { onEachRuntime(t, testRollbackToIstio) }

func testRollbackToIstio(t *testing.T, n *testnode.Node) {
	switchFromIstioAndBack(t, n, func(revision int) error { return n.WritePrimary(testnode.PrimaryRevision(revision)) })
}

func TestRollbackToIstioWithASingleConf(t *testing.T) {
	onEachRuntime(t, testRollbackToIstioWithASingleConf)
}

func testRollbackToIstioWithASingleConf(t *testing.T, n *testnode.Node) {
	// Istio renames the network, and host-local would then hand out the same addresses a second time.
	n.Run(t, "sh", "-ec", "mkdir -p /var/lib/cni/networks/primary; ln -sfn primary /var/lib/cni/networks/k8s-pod-network")
	useSingleConf(t, n)
	switchFromIstioAndBack(t, n, func(revision int) error { return writeSingleConf(n, revision) })
}

// switchFromIstioAndBack calls writePrimary while our agent runs, as a primary CNI that restarts would.
func switchFromIstioAndBack(t *testing.T, n *testnode.Node, writePrimary func(revision int) error) {
	istio := installIstio(t, n)
	underIstio := n.StartPod(t, testnode.SidecarPod("under-istio"))

	n.Install(t)
	if err := writePrimary(1); err != nil {
		t.Fatal(err)
	}
	waitForRevision(t, n, 1)
	underOurs := n.StartPod(t, testnode.SidecarPod("under-ours"))

	expectEntryThroughout := watchEntry(t, n)
	load := startLoad(t, n, underOurs)
	defer load.stop()
	load.during(t, "rollback", func() {
		n.Helm(t, "rollback", testnode.Release)
		istio.expectOnNode(t, n)
	})
	load.stop()
	expectEntryThroughout()
	// A copy of ours that had stayed behind would hide the primary's later settings from the runtime.
	expectLayout(t, n, []string{"ptp", netconf.Type}, testnode.PrimaryFile)
	waitForRevision(t, n, 1)
	n.ExpectCaptured(t, underIstio)

	// A block of ours that had stayed behind would now name a missing program, or capture for a mesh that is gone.
	n.Uninstall(t)
	if _, err := os.Stat(filepath.Join(n.BinDir, netconf.Type)); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("Istio's agent did not delete the plugin: %v", err)
	}
	expectLayout(t, n, []string{"ptp"}, testnode.PrimaryFile)
	n.ExpectUncaptured(t, n.StartPod(t, testnode.SidecarPod("afterwards")))
	n.Delete(t, underIstio, underOurs)
}

// waitForRevision waits until the runtime would use this revision of the primary CNI's settings, and the plugin.
func waitForRevision(t *testing.T, n *testnode.Node, revision int) {
	t.Helper()
	testnode.Eventually(t, fmt.Sprint("the runtime to have revision ", revision), func() error {
		path, content, err := n.FirstFile()
		if err == nil && !strings.Contains(strings.ReplaceAll(string(content), " ", ""), fmt.Sprintf(`"revision":%d,`, revision)) {
			return fmt.Errorf("it uses %s:\n%s", path, content)
		}
		return cmp.Or(err, n.CheckEntry())
	})
}
