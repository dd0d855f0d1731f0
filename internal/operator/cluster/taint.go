package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/render"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// policyLag is how long an API server may go on applying a policy that was changed. It reloads them every second.
const policyLag = 2 * time.Second

var (
	// taintingKinds add the start-up taint to new nodes. A cluster serves them in either version, both or neither.
	taintingKinds = []schema.GroupVersionKind{
		kind(admissionGroup, "v1", "MutatingAdmissionPolicyBinding"),
		kind(admissionGroup, "v1beta1", "MutatingAdmissionPolicyBinding"),
		kind(admissionGroup, "v1", "MutatingAdmissionPolicy"),
		kind(admissionGroup, "v1beta1", "MutatingAdmissionPolicy"),
	}
	// confiningKinds narrow the agent's right to patch nodes, so they are removed after that right.
	confiningKinds = []schema.GroupVersionKind{
		kind(admissionGroup, "v1", "ValidatingAdmissionPolicyBinding"),
		kind(admissionGroup, "v1", "ValidatingAdmissionPolicy"),
	}
)

func addsTaint(o client.Object) bool {
	return slices.ContainsFunc(taintingKinds, func(kind schema.GroupVersionKind) bool { return isKind(o, kind) })
}

// servesTaint reports whether an object is one of those that the chart adds for the start-up taint.
func servesTaint(o client.Object) bool { return o.GetName() == "istio-cni-startup-taint" }

// taintKey returns the start-up taint's key if the object is the one that records it, and otherwise "".
func taintKey(o client.Object) string { return o.GetAnnotations()[render.TaintAnnotation] }

// untaint does for the operator what the chart's hook does for Helm: it takes a start-up taint that no agent
// will remove any more off every node. policyChanged says that the policy which adds it went just now.
func (c *Client) untaint(ctx context.Context, key string, policyChanged bool, options Options) error {
	if policyChanged {
		select {
		case <-ctx.Done():
		case <-time.After(policyLag):
		}
	}
	byHand := "run kubectl taint node NODE " + key + "- for each node that still has it"
	isOurs := func(taint corev1.Taint) bool { return taint.Key == key }
	untainted := 0
	var firstFailure error
	for next := ""; ; {
		var page corev1.NodeList
		if err := c.api.List(ctx, &page, client.Limit(500), client.Continue(next)); err != nil {
			return remedy.Wrap(fmt.Errorf("look for nodes with the taint %s: %w", key, err), "%s", byHand)
		}
		for _, node := range page.Items {
			if !slices.ContainsFunc(node.Spec.Taints, isOurs) {
				continue
			}
			if err := c.removeTaints(ctx, node.Name, isOurs); err == nil {
				untainted++
			} else if firstFailure == nil {
				firstFailure = fmt.Errorf("remove the taint %s from node %s: %w", key, node.Name, err)
			}
		}
		next = page.Continue
		if next == "" {
			break
		}
	}
	if untainted > 0 {
		options.report(api.CNI, Done, "nodes freed of the taint %s: %d", key, untainted)
	}
	return remedy.Wrap(firstFailure, "%s", byHand)
}

// removeTaints starts again if the node changes meanwhile, so that it never undoes another writer's taint.
func (c *Client) removeTaints(ctx context.Context, name string, unwanted func(corev1.Taint) bool) error {
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		var node corev1.Node
		if err := c.api.Get(ctx, client.ObjectKey{Name: name}, &node); err != nil {
			return err
		}
		patch := client.MergeFromWithOptions(node.DeepCopy(), client.MergeFromWithOptimisticLock{})
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, unwanted)
		return c.api.Patch(ctx, &node, patch)
	}))
}
