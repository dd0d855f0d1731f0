package doctor

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
)

// platform is where one kind of node keeps its CNI files, as in the chart's presets.
type platform struct {
	// setting selects it in the chart.
	setting         string
	confDir, binDir string
	// version is part of its kubelet's version, and label is one of its nodes' labels.
	version, label string
}

const k3sConfDir = "/var/lib/rancher/k3s/agent/etc/cni/net.d"

// The defaults come first, since a platform may share one of their directories.
var platforms = []platform{
	{"cniConfDir=/etc/cni/net.d and cniBinDir=/opt/cni/bin, which are the defaults", "/etc/cni/net.d", "/opt/cni/bin", "", ""},
	{"platform=k3s", k3sConfDir, "/var/lib/rancher/k3s/data/cni", "+k3s", ""},
	{"platform=k3d", k3sConfDir, "/bin", "+k3s", ""},
	{"platform=microk8s", "/var/snap/microk8s/current/args/cni-network", "/var/snap/microk8s/current/opt/cni/bin", "", "microk8s.io/cluster"},
	{"platform=openshift", "/etc/cni/multus/net.d", "/var/lib/cni/bin", "", "node.openshift.io/os_id"},
	{"platform=gke", "/etc/cni/net.d", "/home/kubernetes/bin", "-gke", ""},
}

// host is what can be learnt of the node beyond the two mounted directories.
type host struct {
	// root is the node's file system, for reading only. It is empty if that cannot be seen.
	root string
	// likely has the platforms that the Node object points to.
	likely []platform
}

func findHost(ctx context.Context, c Config, client *kubeclient.Client) host {
	h := host{root: filepath.Join(c.Repair.ProcDir, "1", "root")}
	if _, err := os.Stat(h.root); err != nil {
		h.root = ""
	}
	var node struct {
		Metadata struct{ Labels map[string]string }
		Status   struct {
			NodeInfo struct{ KubeletVersion string }
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_ = client.Get(ctx, kubeclient.Path(kubeclient.Core, "", "nodes", c.Repair.Node), &node) // the credential and pods checks report a failure
	for _, p := range platforms {
		if _, labelled := node.Metadata.Labels[p.label]; labelled || p.version != "" && strings.Contains(node.Status.NodeInfo.KubeletVersion, p.version) {
			h.likely = append(h.likely, p)
		}
	}
	return h
}

func (h host) has(path string) bool { return h.root != "" && exists(filepath.Join(h.root, path)) }

// exists does not follow a link, whose target is in the node's terms.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func (h host) hasConfigIn(dir string) bool {
	if h.root == "" {
		return false
	}
	files, _ := os.ReadDir(filepath.Join(h.root, dir)) // most candidates do not exist
	return slices.ContainsFunc(files, func(f os.DirEntry) bool { return conflist.IsConfig(f.Name()) })
}

func (h host) hasProgram(name string) bool {
	return slices.ContainsFunc([]string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}, func(dir string) bool {
		return h.has(filepath.Join(dir, name))
	})
}

// suggest names the best setting other than the current one. seen says whether the node's files bear a platform out.
func (h host) suggest(current, seen func(platform) bool, otherwise string) string {
	for _, p := range slices.Concat(h.likely, platforms) {
		if !current(p) && seen(p) {
			return "set " + p.setting
		}
	}
	if len(h.likely) > 0 && !slices.ContainsFunc(h.likely, current) {
		return "set " + h.likely[0].setting
	}
	return otherwise
}
