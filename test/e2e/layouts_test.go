//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

const singleFile = "10-primary.conf"

// writeSingleConf writes the primary's network as one plugin rather than a list, in one step.
func writeSingleConf(n *testnode.Node, revision int) error {
	config := fmt.Appendf(nil, `{
  "cniVersion": "0.3.1", "name": "primary", "revision": %d, "type": "ptp",
  "ipam": {
    "type": "host-local",
    "ranges": [[{"subnet": "198.51.100.0/24"}], [{"subnet": "2001:db8:2::/64"}]],
    "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]
  }
}
`, revision)
	temp := filepath.Join(n.NetDir, ".primary.new")
	return errors.Join(os.WriteFile(temp, config, 0o644), os.Rename(temp, filepath.Join(n.NetDir, singleFile)))
}

func useSingleConf(t *testing.T, n *testnode.Node) {
	t.Helper()
	if err := errors.Join(writeSingleConf(n, 0), os.Remove(filepath.Join(n.NetDir, testnode.PrimaryFile))); err != nil {
		t.Fatal(err)
	}
}

func TestRenamingASingleConfGivesPodsOneNetwork(t *testing.T) {
	n := newNode(t)
	n.MaxConfNum = 2
	n.Reboot(t, func() { useSingleConf(t, n) })
	before := n.NetFiles(t)
	expectOneCapturedNetwork := func(name string) {
		t.Helper()
		pod := n.StartPod(t, testnode.SidecarPod(name))
		if !n.StartedCaptured(t, pod) {
			t.Errorf("the first connection of pod %s went past its proxy", name)
		}
		if links := n.InNetns(t, pod, "ip", "-brief", "link", "show", "type", "veth").Must(t); strings.Count(links, "\n") != 1 {
			t.Errorf("pod %s has the links:\n%s", name, links)
		}
	}

	n.Install(t, "repair.enabled=false", "cniConfRename=true")
	expectOneCapturedNetwork("first")

	if err := writeSingleConf(n, 1); err != nil {
		t.Fatal(err)
	}
	waitForRevision(t, n, 1)
	expectOneCapturedNetwork("after-a-rewrite")

	n.Uninstall(t)
	single := before[singleFile]
	single.Content = strings.Replace(single.Content, `"revision": 0`, `"revision": 1`, 1)
	expectNetFiles(t, n, map[string]testnode.File{singleFile: single})
}

// The runtime watches only the top directory, so it does not see an edit of the link's target by itself.
func TestRuntimeNoticesAnEditBehindALink(t *testing.T) {
	n := newNode(t)
	n.Run(t, "sh", "-ec", `cd /etc/cni/net.d; mkdir real; cp "$0" real/; ln -s "real/$0" .link; mv .link "$0"`, testnode.PrimaryFile)
	before := n.NetFiles(t)

	n.Install(t, "repair.enabled=false")
	if !n.StartedCaptured(t, n.StartPod(t, testnode.SidecarPod("installed"))) {
		t.Error("the runtime did not notice that the plugin was added")
	}
	if link := n.NetFiles(t)[testnode.PrimaryFile]; link != before[testnode.PrimaryFile] {
		t.Errorf("the link is now %+v", link)
	}

	n.Uninstall(t)
	expectNetFiles(t, n, before)
	if n.StartedCaptured(t, n.StartPod(t, testnode.SidecarPod("uninstalled"))) {
		t.Error("the runtime did not notice that the plugin was removed")
	}
}
