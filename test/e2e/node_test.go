//go:build e2e

// Package e2e tests the product on real nodes; see internal/testutil/testnode. A test spends most of its time
// waiting for Kubernetes, so several run at once, each on a node of its own.
package e2e

import (
	"errors"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// newNode lets the test run beside others, and gives it a node on containerd 1.
func newNode(t *testing.T) *testnode.Node {
	t.Helper()
	return newNodeOn(t, testnode.Containerd1)
}

func newNodeOn(t *testing.T, runtime testnode.Runtime) *testnode.Node {
	t.Helper()
	t.Parallel()
	n := testnode.StartOn(t, runtime)
	t.Cleanup(func() {
		if !t.Failed() {
			expectRemovable(t, n)
		}
	})
	return n
}

// expectRemovable checks that whatever state a test ends in, the product can be uninstalled and pods can be deleted.
func expectRemovable(t *testing.T, n *testnode.Node) {
	t.Helper()
	n.Kubectl(t, "delete", "deployments,replicasets,jobs,pods", "--all", "--wait=false", "--now")
	n.Helm(t, "uninstall", testnode.Release, "--ignore-not-found")
	n.WaitForNoAgent(t)
	testnode.Eventually(t, "the test's pods to go", func() error {
		if left := n.Kubectl(t, "get", "pods", "-o", "name"); left != "" {
			return errors.New(left)
		}
		return nil
	})
}

// onEachRuntime runs a test on a runtime that ignores drop-ins and on one that reads them.
func onEachRuntime(t *testing.T, test func(*testing.T, *testnode.Node)) {
	t.Helper()
	t.Parallel()
	for _, runtime := range []testnode.Runtime{testnode.Containerd1, testnode.Containerd2} {
		t.Run(string(runtime), func(t *testing.T) { test(t, newNodeOn(t, runtime)) })
	}
}
