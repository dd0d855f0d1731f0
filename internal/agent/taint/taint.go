// Package taint removes the start-up taint, which keeps pods off a new node until its agent can capture
// them. It never adds the taint: the chart's admission policy does, or the kubelet as it registers.
//
// A taint is ours if it has the configured key, whatever its value and effect.
package taint

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// DefaultKey is the chart's default, and the key that istiod's untaint controller removes.
const DefaultKey = "cni.istio.io/not-ready"

// CheckKey refuses what is not a taint's key, and the keys with which Kubernetes marks a node as unfit.
func CheckKey(key string) error {
	if len(content.IsLabelKey(key)) > 0 {
		return remedy.New(fmt.Sprintf("%q is not a taint's key", key), "write it like "+DefaultKey+", with no value or effect")
	}
	if strings.HasPrefix(key, "node.kubernetes.io/") || strings.HasPrefix(key, "node.cloudprovider.kubernetes.io/") {
		return remedy.New(fmt.Sprintf("%q belongs to Kubernetes", key), "choose a key that nothing else uses, like "+DefaultKey)
	}
	return nil
}

// Has reports whether any of the taints has the key.
func Has(taints []corev1.Taint, key string) bool {
	return slices.ContainsFunc(taints, func(taint corev1.Taint) bool { return taint.Key == key })
}

// RemoveByHand is the command that does this package's job on one node.
func RemoveByHand(node, key string) string { return "kubectl taint node " + node + " " + key + "-" }

// Remove tries once to take the taints with the key off a node. It reports whether there were any.
func Remove(ctx context.Context, client *kube.Client, name, key string) (removed bool, err error) {
	target := kube.Target{Resource: kube.Nodes, Name: name}
	var node corev1.Node
	err = client.Get(ctx, target, &node)
	if err == nil && Has(node.Spec.Taints, key) {
		err = client.Patch(ctx, target, removal(node.Spec.Taints, key))
		removed = err == nil
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("remove the taint %s from node %s: %w", key, name, err)
	}
	return removed, nil
}

// removal removes each taint by its place in the list, and fails as a whole if another writer has moved
// one. To write the whole list back would undo that writer's change. To require the node's resource
// version instead would fail whenever anything else changed, and a new node changes all the time.
func removal(taints []corev1.Taint, key string) []kube.PatchStep {
	var steps []kube.PatchStep
	for i, taint := range slices.Backward(taints) {
		if taint.Key == key {
			path := fmt.Sprint("/spec/taints/", i)
			steps = append(steps, kube.PatchStep{Op: "test", Path: path + "/key", Value: key}, kube.PatchStep{Op: "remove", Path: path})
		}
	}
	return steps
}
