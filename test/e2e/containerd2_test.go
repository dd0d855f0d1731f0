//go:build e2e

package e2e

import (
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// The tests on containerd 2 start from this one file, because each change of runtime replaces the shared node.

func TestNoPodEscapesAnOwnerThatUndoesEveryEditOnContainerd2(t *testing.T) {
	testNoPodEscapesAnOwnerThatUndoesEveryEdit(t, testnode.SharedOn(t, testnode.Containerd2))
}

func TestHelmUpgradeFromTheLastReleaseAndRollbackOnContainerd2(t *testing.T) {
	testHelmUpgradeFromTheLastReleaseAndRollback(t, testnode.SharedOn(t, testnode.Containerd2))
}

func TestRollbackToIstioOnContainerd2(t *testing.T) {
	testRollbackToIstio(t, testnode.SharedOn(t, testnode.Containerd2))
}

func TestRollbackToIstioWithASingleConfOnContainerd2(t *testing.T) {
	testRollbackToIstioWithASingleConf(t, testnode.SharedOn(t, testnode.Containerd2))
}

func TestMultusFirstOnContainerd2(t *testing.T) {
	testBehindMultus(t, testnode.SharedOn(t, testnode.Containerd2), "thin", "1.0.0")
}
