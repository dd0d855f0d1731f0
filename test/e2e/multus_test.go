//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// realMultus is a folder with Multus's programs, or empty.
var realMultus = os.Getenv("ISTIO_CNI_TEST_MULTUS")

func loadMultus(t *testing.T, n *testnode.Node) {
	t.Helper()
	const thinPlugin = "/usr/src/multus-cni/bin/multus"
	programs := map[string]string{}
	if realMultus == "" {
		programs["/bin/thin_entrypoint"] = testenv.Build(t, "./internal/testutil/testnode/multus")
	} else {
		for _, path := range []string{"/bin/thin_entrypoint", thinPlugin, "/bin/multus-daemon", "/bin/multus-shim"} {
			programs[path] = filepath.Join(realMultus, filepath.Base(path))
		}
	}
	n.LoadPrograms(t, "localhost/multus:test", programs)
}

// multusFile returns Multus's configuration, which is the first.
func multusFile(n *testnode.Node) (path, content string, err error) {
	path, data, err := n.FirstFile()
	if err == nil && !strings.HasPrefix(filepath.Base(path), "00-multus.conf") {
		err = fmt.Errorf("the first file is %s", path)
	}
	return path, string(data), err
}

// restartMultus waits until a new pod of Multus's has written its file afresh.
func restartMultus(t *testing.T, n *testnode.Node) {
	t.Helper()
	path, _, err := multusFile(n)
	if err := errors.Join(err, os.Remove(path)); err != nil {
		t.Fatal(err)
	}
	n.Kubectl(t, "-n", "kube-system", "delete", "pods", "-l", "app=multus")
	waitForMultus(t, n)
}

func waitForMultus(t *testing.T, n *testnode.Node) {
	t.Helper()
	testnode.Eventually(t, "Multus to write its file", func() error {
		_, content, err := multusFile(n)
		if err == nil && !json.Valid([]byte(content)) { // thick Multus writes in place
			return fmt.Errorf("it holds %q", content)
		}
		return err
	})
}

func TestMultusFirst(t *testing.T) {
	t.Parallel()
	type pairing struct {
		runtime          testnode.Runtime
		kind, cniVersion string
	}
	pairings := []pairing{{testnode.Containerd1, "thin", "0.3.1"}, {testnode.Containerd2, "thin", "1.0.0"}}
	if realMultus != "" { // thick Multus has no stand-in, and the rest would lengthen every run
		pairings = append(pairings,
			pairing{testnode.Containerd1, "thick", "0.3.1"}, pairing{testnode.Containerd1, "thin", "1.0.0"},
			pairing{testnode.Containerd2, "thin", "0.3.1"}, pairing{testnode.Containerd2, "thick", "0.3.1"})
	}
	for _, p := range pairings {
		t.Run(fmt.Sprint(p.kind, " with CNI ", p.cniVersion, " on ", p.runtime), func(t *testing.T) {
			testBehindMultus(t, newNodeOn(t, p.runtime), p.kind, p.cniVersion)
		})
	}
}

// The stand-in knows no named networks, so this has cases only with the real Multus.
func TestMultusCallsThePluginAsANetwork(t *testing.T) {
	t.Parallel()
	if realMultus == "" {
		t.Skip("the stand-in for Multus has no named networks; set ISTIO_CNI_TEST_MULTUS to a folder with Multus's programs")
	}
	for name, tc := range map[string]struct{ kind, values string }{
		"thin":                      {"thin", "chained=false,provider=multus"},
		"thick":                     {"thick", "chained=false,provider=multus"},
		"thin, in its directory":    {"thin", "chained=false,provider=multus,cniConfDir=/etc/cni/multus/net.d,cniConfFileName=istio-cni.conf"},
		"thin, and chained as well": {"thin", "provider=multus"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			installMultus(t, n, tc.kind, "0.3.1")
			n.Install(t, tc.values)
			pod := testnode.MeshPod("web")
			pod.Annotations["k8s.v1.cni.cncf.io/networks"] = "default/istio-cni" // as istiod adds it
			pod = n.StartPod(t, pod)
			if !n.StartedCaptured(t, pod) {
				t.Error("the pod's first connection went past its proxy")
			}
			waitForLog(t, n, n.Agent(t), "cni-plugin", "default/web ", "captured")
			t.Log(n.Exec(n.Agent(t), "install-cni", "install-cni", "doctor").Must(t))
			n.Delete(t, pod)
			n.Uninstall(t)
		})
	}
}

func installMultus(t *testing.T, n *testnode.Node, kind, cniVersion string) {
	t.Helper()
	// The primary's version decides whether Multus writes a single plugin or a list.
	if err := n.WritePrimary(strings.Replace(testnode.PrimaryConfig, "1.0.0", cniVersion, 1)); err != nil {
		t.Fatal(err)
	}
	loadMultus(t, n)
	manifests := "test/e2e/testdata/multus-account.yaml,test/e2e/testdata/multus-" + kind + ".yaml"
	n.Kubectl(t, "apply", "-f", manifests)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%v\n%+v", n.Try("kubectl", "-n", "kube-system", "logs", "-l", "app=multus", "--tail", "30"), n.NetFiles(t))
		}
		n.Kubectl(t, "delete", "--cascade=foreground", "-f", manifests)
	})
	waitForMultus(t, n)
}

func testBehindMultus(t *testing.T, n *testnode.Node, kind, cniVersion string) {
	installMultus(t, n, kind, cniVersion)
	// Thin Multus writes a new token at each start.
	configs := func() map[string]testnode.File {
		files := n.NetFiles(t)
		maps.DeleteFunc(files, func(path string, _ testnode.File) bool { return strings.HasPrefix(path, "multus.d/") })
		return files
	}
	before := configs()
	expectCaptured := func(name string) {
		t.Helper()
		pods := startAll(t, n, testnode.SidecarPod(name), testnode.PlainPod(name+"-plain"))
		if !n.StartedCaptured(t, pods[name]) {
			t.Errorf("the first connection of pod %s went past its proxy", name)
		}
		n.ExpectCaptured(t, pods[name])
		n.ExpectUncaptured(t, pods[name+"-plain"])
		if realMultus != "" && pods[name].Annotations["k8s.v1.cni.cncf.io/network-status"] == "" {
			t.Errorf("pod %s did not get its network through Multus", name)
		}
	}

	n.Install(t)
	expectCaptured("installed")
	t.Log(n.Exec(n.Agent(t), "install-cni", "install-cni", "doctor").Must(t))

	// Each restart of Multus would leave a gap if it took the agent to put the plugin back.
	resume := n.Pause(t, n.PID(t, n.Agent(t), "install-cni"))
	restartMultus(t, n)
	expectCaptured("regenerated")
	resume()
	n.WaitForAgent(t)
	if _, content, err := multusFile(n); err != nil || strings.Count(strings.ReplaceAll(content, " ", ""), `"type":"`+netconf.Type) > 1 {
		t.Errorf("Multus's file would run the plugin twice (%v):\n%s", err, content)
	}

	n.Uninstall(t)
	after := configs()
	// Multus gives itself the capabilities of the plugins that it copies, and keeps ours until it next starts.
	inherited := regexp.MustCompile(`\s*"capabilities": ?\{"` + regexp.QuoteMeta(netconf.PodAnnotationsCapability) + `":true\},`)
	for path, file := range after {
		if strings.HasPrefix(path, "00-multus.conf") {
			file.Content = inherited.ReplaceAllString(file.Content, "")
			after[path] = file
		}
	}
	expectSameFiles(t, before, after)
	if n.StartedCaptured(t, n.StartPod(t, testnode.SidecarPod("uninstalled"))) {
		t.Error("the plugin still runs")
	}
	n.Kubectl(t, "delete", "pods", "--all") // while Multus can still do its part
}
