package doctor

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/taint"
)

// startupTaint checks that the node is rid of the start-up taint. While that is off, it speaks only if the
// node has Istio's taint, which a rollback can leave behind. restPassed is whether every other check did:
// a taint that stays is usually the effect of another fault.
func (c Config) startupTaint(node *corev1.Node, readErr error, restPassed bool) []Check {
	on, key := c.StartupTaint != "", cmp.Or(c.StartupTaint, taint.DefaultKey)
	tainted, stays := taint.Has(node.Spec.Taints, key), "the taint "+key+" keeps pods off this node"
	var check Check
	switch {
	case !on && !tainted:
		return nil
	case !on:
		check = warn(stays+", and this agent is not set to remove it", "unless istiod removes it, set startupTaint.enabled=true or run "+taint.RemoveByHand(c.NodeName, key))
	case readErr != nil:
		check = fail("the node's taints cannot be read: "+readErr.Error(), "restore the agent's service account and RBAC with helm upgrade, or check the API server")
	case !tainted:
		check = pass("the node does not have the taint %s", key)
	case restPassed:
		check = fail(stays+", although the plugin is installed", "read in this pod's log why the agent cannot remove it, or run "+taint.RemoveByHand(c.NodeName, key))
	default:
		check = fail(stays, "fix the other failures, and the agent removes it")
	}
	return []Check{check}
}
