package agent

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/agent/hostdir"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func eitherBinDir(n *testagent.Node) []string {
	return []string{
		"CNI_BIN_DIR=/home/kubernetes/bin", "MOUNTED_CNI_BIN_DIR=" + n.Path("home"),
		"FALLBACK_CNI_BIN_DIR=/opt/cni/bin", "MOUNTED_FALLBACK_CNI_BIN_DIR=" + n.Path("opt"), "POLL_INTERVAL=100ms",
	}
}

func TestThePluginGoesWhereThePrimaryCNIsProgramsAre(t *testing.T) {
	for name, tc := range map[string]struct {
		files []string
		want  string
	}{
		"GKE":                                 {[]string{"home/ptp"}, "home"},
		"GKE, with plugins in both":           {[]string{"home/ptp", "opt/ptp", "opt/loopback"}, "home"},
		"Distributed Cloud":                   {[]string{"opt/ptp"}, "opt"},
		"Distributed Cloud, after a mistake":  {[]string{"home/istio-cni", "opt/ptp"}, "opt"},
		"Distributed Cloud, with GKE's tools": {[]string{"home/kubelet", "home/loopback", "opt/ptp"}, "opt"},
		"only the runtime's own plugin":       {[]string{"home/kubelet", "opt/loopback"}, "opt"},
		"only one directory":                  {[]string{"opt/README"}, "opt"},
	} {
		t.Run(name, func(t *testing.T) {
			n := testagent.NewNode(t, testkube.Shared(t))
			for _, file := range tc.files {
				n.Write(file, "")
			}
			n.Start(eitherBinDir(n)...).WaitReady()
			for _, dir := range []string{"home", "opt"} {
				if got := n.Read(dir+"/istio-cni") != ""; got != (dir == tc.want) {
					t.Errorf("the plugin is in %s: %v", dir, got)
				}
				existed := slices.ContainsFunc(tc.files, func(file string) bool { return filepath.Dir(file) == dir })
				if hostdir.Exists(n.Path(dir)) != existed {
					t.Errorf("the agent made %s", dir)
				}
			}
			if out, err := n.Command(append(eitherBinDir(n), "uninstall", "--purge")...).CombinedOutput(); err != nil || hostdir.Exists(n.Path(tc.want+"/istio-cni")) {
				t.Errorf("uninstall did not find the plugin: %v\n%s", err, out)
			}
		})
	}
}

func TestAWrongGuessAtTheBinaryDirectoryIsCorrected(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	n.Must(os.Mkdir(n.Path("home"), 0o755))
	a := n.Start(eitherBinDir(n)...)
	a.WaitLog("/home/kubernetes/bin/istio-cni")
	n.Write("opt/ptp", "")
	waitForRemount(t, a)
	n.Start(eitherBinDir(n)...).WaitReady().WaitLog("/opt/cni/bin/istio-cni")
}

func TestHalfAFallbackIsRefused(t *testing.T) {
	n := testagent.NewNode(t, testkube.Shared(t))
	if out, err := n.Command("FALLBACK_CNI_BIN_DIR=/opt/cni/bin").CombinedOutput(); err == nil || !strings.Contains(string(out), "set both or neither") {
		t.Errorf("%v\n%s", err, out)
	}
}
