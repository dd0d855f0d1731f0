//go:build e2e

package e2e

import (
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

func TestDeletingTheNamespaceUninstalls(t *testing.T) {
	n := newNode(t)
	before := n.NetFiles(t)
	n.Install(t)

	n.Kubectl(t, "delete", "namespace", testnode.Namespace, "--timeout=3m")
	expectNetFiles(t, n, before)
	n.ExpectUncaptured(t, n.StartPod(t, testnode.SidecarPod("mesh")))
}
