package doctor

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/agent/taint"
)

// CheckStartupTaint adds a check that the node is rid of the start-up taint, whose key is empty while
// it is off. It then speaks only if the node has Istio's taint, which a rollback can leave behind.
// Call it after Examine: a taint that stays is usually the effect of another fault.
func (r *Report) CheckStartupTaint(ctx context.Context, c Config, key string) {
	const name = "startup-taint"
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	var node corev1.Node
	err := kube.New(c.Install.Server, c.Install.Credential).Get(ctx, kube.Target{Resource: kube.Nodes, Name: c.NodeName}, &node)
	on, key := key != "", cmp.Or(key, taint.DefaultKey)
	tainted, stays := taint.Has(node.Spec.Taints, key), "the taint "+key+" keeps pods off this node"
	switch {
	case !on && tainted:
		r.add(name, warn(stays+", and this agent is not set to remove it", "unless istiod removes it, set startupTaint.enabled=true or run "+taint.RemoveByHand(c.NodeName, key)))
	case !on:
	case err != nil:
		r.add(name, fail("the node's taints cannot be read: "+err.Error(), "restore the agent's service account and RBAC with helm upgrade, or check the API server"))
	case !tainted:
		r.add(name, pass("the node does not have the taint %s", key))
	case r.OK:
		r.add(name, fail(stays+", although the plugin is installed", "read in this pod's log why the agent cannot remove it, or run "+taint.RemoveByHand(c.NodeName, key)))
	default:
		r.add(name, fail(stays, "fix the other failures, and the agent removes it"))
	}
}
