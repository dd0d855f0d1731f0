//go:build e2e

package e2e

import (
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

func TestDeletingTheNamespaceUninstalls(t *testing.T) {
	n := testnode.Shared(t)
	before := n.NetFiles(t)
	n.Install(t)
	// Helm's record of the release goes with the namespace, and the cluster-wide objects stay.
	manifest := n.Helm(t, "get", "manifest", testnode.Release)
	t.Cleanup(func() { n.Pipe(manifest, "kubectl", "delete", "--ignore-not-found", "-f", "-").Must(t) })

	n.Kubectl(t, "delete", "namespace", testnode.Namespace, "--timeout=3m")
	expectNetFiles(t, n, before)
	n.ExpectUncaptured(t, n.StartPod(t, testnode.SidecarPod("mesh")))
}
