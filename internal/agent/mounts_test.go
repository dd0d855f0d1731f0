package agent

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// mountedNode is a node whose agent reaches its directories through bind mounts, as in a container. The
// node's own file system is under "node".
type mountedNode struct {
	*testagent.Node
	t *testing.T
	// sources has the node's directory for each of the agent's.
	sources map[string]string
}

// newMountedNode moves the test into a mount namespace of its own, which ends with the test's thread.
func newMountedNode(t *testing.T, seesNode bool) *mountedNode {
	testenv.Root(t)
	n := &mountedNode{Node: withDaemonSet(t), t: t}
	n.sources = map[string]string{"bin": "node/opt/cni/bin", "net.d": "node/etc/cni/net.d", "run": "node/run/istio-cni"}
	for mounted := range n.sources {
		n.Must(os.MkdirAll(n.Path(mounted), 0o755))
		n.makeDir(mounted)
	}
	// The run directory's path leads through an absolute link on the node, as /var/run does.
	n.Must(os.MkdirAll(n.Path("node"+n.Dir), 0o755))
	n.Must(os.Symlink("/run/istio-cni", n.Path("node"+n.Path("run"))))
	if seesNode {
		n.Must(os.MkdirAll(n.Path("proc/1"), 0o755))
		n.Must(os.Symlink(n.Path("node"), n.Path("proc/1/root")))
	}
	runtime.LockOSThread()
	n.Must(unix.Unshare(unix.CLONE_NEWNS))
	n.Must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	n.Mounts = fmt.Sprintf("/proc/%d/task/%d/ns/mnt", os.Getpid(), unix.Gettid())
	t.Cleanup(n.unmount)
	return n
}

// makeDir makes one of the node's directories, with what its owner puts there.
func (n *mountedNode) makeDir(mounted string) {
	n.Must(os.MkdirAll(n.Path(n.sources[mounted]), 0o755))
	switch mounted {
	case "bin":
		n.Write(n.sources[mounted]+"/ptp", "")
	case "net.d":
		n.Write(n.sources[mounted]+"/"+filepath.Base(primaryFile), testagent.Primary)
	}
}

func (n *mountedNode) unmount() {
	for mounted := range n.sources {
		_ = unix.Unmount(n.Path(mounted), unix.MNT_DETACH) // at first there is nothing to unmount
	}
}

// startContainer mounts the directories that the node has now, and starts an agent.
func (n *mountedNode) startContainer(words ...string) *testagent.Agent {
	n.unmount()
	for mounted, source := range n.sources {
		n.Must(unix.Mount(n.Path(source), n.Path(mounted), "", unix.MS_BIND, ""))
	}
	return n.Start(words...)
}

func (n *mountedNode) moveAside(mounted string) {
	n.Must(os.Rename(n.Path(n.sources[mounted]), n.Path(n.sources[mounted]+".old")))
}

// remove keeps trying, since the agent puts its files back as they go.
func (n *mountedNode) remove(mounted string) {
	n.Eventually("the directory is gone", func() bool { return os.RemoveAll(n.Path(n.sources[mounted])) == nil })
}

func waitUnready(a *testagent.Agent, text string) {
	a.Eventually("/readyz fails with "+text, func() bool {
		code, reason := a.Get(a.HealthPort, "/readyz")
		return code == http.StatusServiceUnavailable && strings.Contains(reason, text)
	})
}

func waitForRemount(t *testing.T, a *testagent.Agent) {
	t.Helper()
	a.WaitLog(errRemount.Error())
	if state, err := a.Process.Wait(); err != nil || state.ExitCode() != 1 {
		t.Fatalf("the agent ended with %v, %v", state, err)
	}
}

func TestTheAgentRestartsWhenADirectoryIsMadeAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		dir      string
		seesNode bool
		lose     func(*mountedNode, string)
	}{
		"binaries moved":                       {"bin", true, (*mountedNode).moveAside},
		"configuration deleted":                {"net.d", true, (*mountedNode).remove},
		"binaries deleted, with no /proc":      {"bin", false, (*mountedNode).remove},
		"configuration moved, with no /proc":   {"net.d", false, (*mountedNode).moveAside},
		"run directory deleted":                {"run", true, (*mountedNode).remove},
		"run directory moved, with no /proc":   {"run", false, (*mountedNode).moveAside},
		"a link that leads to a new directory": {"bin", true, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newMountedNode(t, tc.seesNode)
			if tc.lose == nil {
				link := n.Path(n.sources[tc.dir])
				n.moveAside(tc.dir)
				n.Must(os.Symlink("bin.old", link))
				tc.lose = func(*mountedNode, string) { n.Must(os.Remove(link)) }
			}
			a := n.startContainer().WaitReady()
			tc.lose(n, tc.dir)
			a.WaitLog("was moved or deleted")
			// Nothing but the runtime makes the run directory, so for that the agent must not wait.
			if tc.dir == "run" {
				waitForRemount(t, a)
				n.makeDir(tc.dir)
			} else {
				n.makeDir(tc.dir)
				waitForRemount(t, a)
			}
			if tc.dir != "net.d" && !strings.Contains(n.Read(primaryFile), `"istio-cni"`) {
				t.Error("the agent took the plugin out as it restarted")
			}
			n.startContainer().WaitReady()
			if !installed(n.Node) || n.Read(n.sources["bin"]+"/istio-cni") == "" {
				t.Error("the plugin is not in the node's directories")
			}
		})
	}
}

func TestTheAgentWaitsUnreadyWhileADirectoryIsAbsent(t *testing.T) {
	t.Parallel()
	n := newMountedNode(t, true)
	a := n.startContainer().WaitReady()
	n.moveAside("net.d")
	waitUnready(a, "the node's CNI configuration directory /etc/cni/net.d was moved or deleted")
	time.Sleep(detachedWait + 2*mountCheckInterval)
	waitUnready(a, "was moved or deleted")
	a.WaitMetric("istio_cni_install_ready", 0)

	n.Must(os.Rename(n.Path(n.sources["net.d"]+".old"), n.Path(n.sources["net.d"])))
	a.WaitReady().WaitMetric("istio_cni_install_ready", 1)
}

// Istio's chart mounts whichever directory its values name, and leaves the agent's idea of the path at its default.
func TestAPathThatWasNeverTheMountedOneIsNotALoss(t *testing.T) {
	t.Parallel()
	n := newMountedNode(t, true)
	a := n.startContainer("CNI_BIN_DIR=/etc/cni/net.d", "CNI_NET_DIR=/absent").WaitReady()
	time.Sleep(2 * mountCheckInterval)
	if strings.Contains(a.Log(), "was moved or deleted") {
		t.Fatal("the agent thinks that it has lost a directory")
	}
	n.moveAside("bin")
	waitUnready(a, "the node's CNI binary directory was moved or deleted")
}

func TestAnAgentThatIsStoppedWithoutItsBinaryDirectoryLetsTheNextOneStart(t *testing.T) {
	t.Parallel()
	n := newMountedNode(t, true)
	a := n.startContainer().WaitReady()
	n.moveAside("bin")
	a.Stop()
	if got := n.Read(primaryFile); got != testagent.Primary {
		t.Errorf("the configuration names a plugin that the runtime cannot find: %s", got)
	}
}

func TestAReplacedDirectoryDoesNotUndoTheUninstallCommand(t *testing.T) {
	t.Parallel()
	n := newMountedNode(t, true)
	a := n.startContainer().WaitReady()
	if out, err := n.Command("uninstall").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	n.remove("run")
	time.Sleep(3 * mountCheckInterval)
	waitUnready(a, "uninstall was run")
}
