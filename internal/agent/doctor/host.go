package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/hostdir"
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
	// likelyPlatforms are those that the Node object's version or labels point to.
	likelyPlatforms []platform
}

func findHost(procDir string, node *corev1.Node) host {
	h := host{root: filepath.Join(procDir, "1", "root")}
	if _, err := os.Stat(h.root); err != nil {
		h.root = ""
	}
	for _, p := range platforms {
		_, hasLabel := node.Labels[p.label]
		hasVersion := p.version != "" && strings.Contains(node.Status.NodeInfo.KubeletVersion, p.version)
		if hasLabel || hasVersion {
			h.likelyPlatforms = append(h.likelyPlatforms, p)
		}
	}
	return h
}

func (h host) has(path string) bool {
	return h.root != "" && hostdir.Exists(filepath.Join(h.root, path))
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

// suggest returns a remedy that names the best platform other than the current one. fitsFiles reports
// whether the node has files where a platform would keep them.
func (h host) suggest(current, fitsFiles func(platform) bool, otherwise string) string {
	for _, p := range slices.Concat(h.likelyPlatforms, platforms) {
		if !current(p) && fitsFiles(p) {
			return "set " + p.setting
		}
	}
	if len(h.likelyPlatforms) > 0 && !slices.ContainsFunc(h.likelyPlatforms, current) {
		return "set " + h.likelyPlatforms[0].setting
	}
	return otherwise
}
