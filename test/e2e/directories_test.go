//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// coverWithCopy mounts a copy of a directory over it. The node's CNI directories are mount
// points, which cannot be moved; in a copy of their parent they can.
func coverWithCopy(t *testing.T, n *testnode.Node, dir string) {
	t.Helper()
	n.Run(t, "sh", "-ec", `copy=$(mktemp -d -p "$1"); cp -a "$0/." "$copy"; mount --bind "$copy" "$0"`, dir, n.Dir)
}

// reloadRuntime has containerd read /etc/cni/net.d again. It watches only the directory that it started with,
// so on a real node the new one is read once containerd has restarted.
func reloadRuntime(t *testing.T, n *testnode.Node) {
	t.Helper()
	if err := n.WritePrimary(testnode.PrimaryConfig); err != nil {
		t.Fatal(err)
	}
}

func waitForReadyz(t *testing.T, n *testnode.Node, agent *corev1.Pod, code int, text string) {
	t.Helper()
	testnode.Eventually(t, fmt.Sprintf("/readyz to answer %d %s", code, text), func() error {
		got, body, err := n.Get(agent, 8000, "/readyz")
		if err == nil && (got != code || !strings.Contains(body, text)) {
			return fmt.Errorf("it answers %d %s", got, body)
		}
		return err
	})
}

func TestTheAgentRecoversWhenItsDirectoriesAreMadeAgain(t *testing.T) {
	t.Parallel()
	const (
		moveBinaries = `mv /opt/cni/bin /opt/cni/bin.old`
		makeBinaries = `cp -a "$0" /opt/cni/bin`
		deleteConfig = `until rm -rf /etc/cni/net.d; do :; done`
		makeConfig   = `cp -a "$1" /etc/cni/net.d`
		deleteRunDir = `until rm -rf /var/run/istio-cni; do :; done`
	)
	for _, tc := range []struct {
		name, chart, value string
		// lose and remake are scripts, which get the original binary and configuration directories.
		lose, remake string
	}{
		{"the binaries", testnode.Chart, "repair.enabled=true", moveBinaries, makeBinaries},
		{"the configuration, under Istio's chart", istioChart, "image=" + testnode.CNIImage, deleteConfig, makeConfig},
		{"all three, with repair off", testnode.Chart, "repair.enabled=false", strings.Join([]string{moveBinaries, deleteConfig, makeBinaries, makeConfig, deleteRunDir}, "; "), ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			n := newNode(t)
			coverWithCopy(t, n, "/opt/cni")
			coverWithCopy(t, n, "/etc/cni")
			n.InstallChart(t, tc.chart, tc.value)
			agent := n.Agent(t)
			waitForReadyz(t, n, agent, http.StatusOK, "ready")
			reloadRuntime(t, n)
			sandbox := n.PID(t, agent, "")

			n.Run(t, "sh", "-ec", tc.lose, n.BinDir, n.NetDir)
			if tc.remake != "" {
				waitForReadyz(t, n, agent, http.StatusServiceUnavailable, "was moved or deleted")
				if doctor := n.Exec(agent, "install-cni", "install-cni", "doctor"); doctor.Code != 1 || !strings.Contains(doctor.Stdout, "was moved or deleted") {
					t.Errorf("doctor does not report it: %v", doctor)
				}
				n.Run(t, "sh", "-ec", tc.remake, n.BinDir, n.NetDir)
			}
			agent = n.WaitFor(t, agent, "to restart", func(pod *corev1.Pod) bool { return pod.Status.ContainerStatuses[0].RestartCount > 0 })
			waitForReadyz(t, n, agent, http.StatusOK, "ready")
			reloadRuntime(t, n)

			// Repair leaves a running pod alone, so only the plugin can have captured this one.
			n.ExpectCaptured(t, n.StartPod(t, testnode.SidecarPod("mesh")))
			if now := n.Agent(t); now.Status.ContainerStatuses[0].RestartCount != 1 || n.PID(t, now, "") != sandbox {
				t.Errorf("want one restart in the same sandbox, got %+v", now.Status.ContainerStatuses)
			}
		})
	}
}

func TestAClusterWithGKEInItsVersionNeedsNoValue(t *testing.T) {
	n := newNode(t)
	n.LoadCNIImage(t)
	// The node shares /home with the machine.
	n.Run(t, "sh", "-ec", `cd "$(mktemp -d -p "$0")"; mkdir upper work; mount -t overlay overlay -o "lowerdir=/home,upperdir=$PWD/upper,workdir=$PWD/work" /home`, n.Dir)
	n.Apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+testnode.Namespace+"}}")
	manifest := n.Helm(t, "template", testnode.Release, testnode.Chart, "--kube-version", "v1.34.1-gke.1200")

	expectCaptureFrom := func(t *testing.T, binDir, otherDir string) {
		n.Apply(t, manifest)
		t.Cleanup(func() {
			n.Pipe(manifest, "kubectl", "delete", "-f", "-").Must(t)
			n.WaitForNoAgent(t)
		})
		waitForLog(t, n, n.WaitForAgent(t), "installed "+filepath.Join(binDir, "istio-cni"))
		n.ExpectCaptured(t, n.StartPod(t, testnode.SidecarPod("from"+strings.ReplaceAll(binDir, "/", "-"))))
		if files := n.Run(t, "find", otherDir, "-mindepth", "1"); files != "" {
			t.Errorf("the directory that the runtime does not use has:\n%s", files)
		}
	}
	t.Run("on a node of Google Distributed Cloud", func(t *testing.T) { expectCaptureFrom(t, "/opt/cni/bin", "/home/kubernetes/bin") })
	t.Run("on a node of GKE, whose /opt is read-only", func(t *testing.T) {
		// This node's containerd keeps looking in /opt/cni/bin. A link leads it on, and is a dead end in a container.
		n.Run(t, "sh", "-ec", `mkdir -p /home/kubernetes/bin; cp -a "$0/." /home/kubernetes/bin; rm -f /home/kubernetes/bin/istio-cni*
			mount -t tmpfs tmpfs /opt/cni; ln -s /home/kubernetes/bin /opt/cni/bin; mount -o remount,ro /opt/cni`, n.BinDir)
		t.Cleanup(func() { n.Run(t, "umount", "--lazy", "/opt/cni") })
		expectCaptureFrom(t, "/home/kubernetes/bin", "/opt/cni/bin")
	})
}
