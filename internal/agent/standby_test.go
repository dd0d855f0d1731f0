package agent

import (
	"os"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
)

func TestAStandbyThatCouldNotTakeOverIsNotReady(t *testing.T) {
	t.Parallel()
	n := withDaemonSet(t)
	n.Start().WaitReady()
	n.Must(os.Mkdir(n.Path("empty"), 0o755))
	// These copies hold everything that the real directories do, the plugin included.
	n.Must(os.CopyFS(n.Path("net.d.bak"), os.DirFS(n.Path("net.d"))))
	n.Must(os.CopyFS(n.Path("bin.bak"), os.DirFS(n.Path("bin"))))
	n.Must(os.Symlink("net.d", n.Path("link")))

	wrong := map[*testagent.Agent]string{
		n.Start("MOUNTED_CNI_NET_DIR=" + n.Path("empty")):     "waiting for the primary CNI",
		n.Start("MOUNTED_CNI_NET_DIR=" + n.Path("net.d.bak")): "correct cniConfDir",
		n.Start("MOUNTED_CNI_BIN_DIR=" + n.Path("empty")):     "cniBinDir",
		n.Start("MOUNTED_CNI_BIN_DIR=" + n.Path("bin.bak")):   "correct cniBinDir",
		n.Start("CNI_CONF_NAME=20-other.conflist"):            "cniConfFileName",
	}
	for a, reason := range wrong {
		waitUnready(a, reason)
	}
	// By the time that this one is ready, the others have waited as long.
	right := n.Start("MOUNTED_CNI_NET_DIR=" + n.Path("link")).WaitReady()
	for a, reason := range wrong {
		waitUnready(a, reason)
		if strings.Contains(a.Log(), "standing by") {
			t.Errorf("despite %q, the agent was ready", reason)
		}
	}

	n.Write(primaryFile, "{")
	waitUnready(right, "cannot be loaded")
}

func TestAStandbyBehindTheLastReleaseGoesByItsFiles(t *testing.T) {
	t.Parallel()
	n := withDaemonSet(t)
	n.Start().WaitReady().Stop()
	// What is left is an agent of that release as a standby sees it: its files and the lock, but no claims.
	lock, err := install.Lock(t.Context(), n.Path("run"), func() {})
	n.Must(err)
	defer lock.Close()
	n.Write("other.d/10-primary.conflist", testagent.Primary)
	n.Write("other-bin/ptp", "")

	waitUnready(n.Start("MOUNTED_CNI_NET_DIR="+n.Path("other.d")), "correct cniConfDir")
	waitUnready(n.Start("MOUNTED_CNI_BIN_DIR="+n.Path("other-bin")), "correct cniBinDir")
	waitUnready(n.Start(), errPredecessor.Error())
}
