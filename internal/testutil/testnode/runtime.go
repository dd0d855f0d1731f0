package testnode

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// Runtime is a container runtime that a node can run.
type Runtime string

const (
	// Containerd1 is Debian's containerd, which ignores drop-ins.
	Containerd1 Runtime = "containerd-1"
	// Containerd2 is the one that hack/deps builds, which reads them.
	Containerd2 Runtime = "containerd-2"
)

// Without CAP_SYS_RESOURCE nothing may lower oom_score_adj, so containerd does not try.
const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + StandInImage + `"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
max_conf_num = %d
`

// writeRuntime configures containerd, and links its programs into the first directory on the node's PATH.
func (n *Node) writeRuntime(t testing.TB) {
	t.Helper()
	config := fmt.Sprintf(containerdConfig, max(n.MaxConfNum, 1))
	check(t, os.WriteFile(filepath.Join(n.Dir, "containerd.toml"), []byte(config), 0o600))

	links := filepath.Join(n.Dir, "runtime")
	check(t, os.RemoveAll(links))
	check(t, os.Mkdir(links, 0o755))
	for _, name := range []string{"containerd", "containerd-shim-runc-v2"} {
		program := name
		if n.Runtime == Containerd2 {
			program = filepath.Join(testenv.ToolsDir(), "containerd2", name)
		}
		check(t, os.Symlink(testenv.Program(t, program), filepath.Join(links, name)))
	}
}
