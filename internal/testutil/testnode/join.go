package testnode

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Registration is what a kubelet puts on its Node as it creates it.
type Registration struct {
	Labels labels.Set
	Taints []corev1.Taint
}

// Join adds the node JoinedName to n's cluster until the test ends, and returns it once it is Ready. It has
// n's runtime, and namespaces, disks and pod ranges of its own. Its only image is StandInImage, so an agent
// that is scheduled to it waits until LoadCNIImage is called on it.
//
// The scheduler may put any pod on either node. Call methods that look at a pod's processes or files, or at
// the agent, on the node that the pod is on.
func (n *Node) Join(t testing.TB, registration Registration) *Node {
	t.Helper()
	joined := &Node{
		Name: JoinedName, Runtime: n.Runtime,
		addresses: joinedAddresses, first: n, registration: registration, authority: n.authority,
	}
	t.Cleanup(func() {
		n.Kubectl(t, "delete", "node", JoinedName, "--ignore-not-found")
		// No kubelet is left to confirm that they have stopped.
		n.Kubectl(t, "delete", "pods", "--all-namespaces", "--field-selector", "spec.nodeName="+JoinedName, "--force", "--grace-period=0")
	})
	joined.run(t)
	t.Cleanup(func() {
		joined.describeIfFailed(t)
		check(t, joined.stop())
	})
	return joined
}
