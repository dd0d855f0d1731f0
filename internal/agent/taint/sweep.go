package taint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const (
	// The chart has this ClusterRole for as long as the taint is on, with the key in this annotation.
	roleName      = "istio-cni-startup-taint"
	keyAnnotation = "mesh-capture/startup-taint"

	// policyLag is how long an API server may go on applying a policy that was deleted. It reloads them every second.
	policyLag = 2 * time.Second
	// sweepWorkers is how many nodes are patched at a time.
	sweepWorkers = 8
)

// ErrInUse is why Sweep leaves every node as it is.
var ErrInUse = errors.New("the start-up taint is still turned on, so each node's agent removes it")

// Sweep removes the taint from every node, including those that never had an agent, and returns their
// names. It retries until ctx ends, because the rights that it runs with are usually seconds old.
//
// It refuses while the chart still uses the key. Tools that apply a chart's hooks along with the rest
// run it at install time, when it would open nodes that cannot capture yet.
func Sweep(ctx context.Context, client *kube.Client, key string) (untainted []string, err error) {
	var inUse bool
	err = retry(ctx, func() (err error) {
		inUse, err = chartUses(ctx, client, key)
		return err
	})
	if err != nil {
		return nil, err
	}
	if inUse {
		return nil, ErrInUse
	}
	time.Sleep(policyLag)
	err = retry(ctx, func() error {
		names, err := sweepOnce(ctx, client, key)
		untainted = append(untainted, names...)
		return err
	})
	return untainted, remedy.Wrap(err, "run %s for each node that still has it", RemoveByHand("NODE", key))
}

// retry returns the last failure that was not just the end of ctx, since that is the one to explain.
func retry(ctx context.Context, attempt func() error) error {
	var cause error
	err := kube.Retry(ctx, attempt, func(err error) bool {
		cause = err
		return true
	})
	if err != nil && cause != nil {
		return cause
	}
	return err
}

func chartUses(ctx context.Context, client *kube.Client, key string) (bool, error) {
	uses, err := kube.List(ctx, client, kube.Query{Resource: kube.ClusterRoles, Fields: "metadata.name=" + roleName},
		func(role *metav1.PartialObjectMetadata) bool {
			return role.DeletionTimestamp == nil && role.Annotations[keyAnnotation] == key
		})
	if err != nil {
		return false, fmt.Errorf("look for ClusterRole %s: %w", roleName, err)
	}
	return slices.Contains(uses, true), nil
}

// sweepOnce tries every tainted node, so that one that refuses holds up no other, and returns the first failure.
func sweepOnce(ctx context.Context, client *kube.Client, key string) (untainted []string, err error) {
	type state struct {
		name             string
		tainted, removed bool
	}
	nodes, err := kube.List(ctx, client, kube.Query{Resource: kube.Nodes}, func(node *corev1.Node) *state {
		return &state{name: node.Name, tainted: Has(node.Spec.Taints, key)}
	})
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	var group errgroup.Group
	group.SetLimit(sweepWorkers)
	for _, node := range nodes {
		if node.tainted {
			group.Go(func() (err error) {
				node.removed, err = Remove(ctx, client, node.name, key)
				return err
			})
		}
	}
	err = group.Wait()
	for _, node := range nodes {
		if node.removed {
			untainted = append(untainted, node.name)
		}
	}
	return untainted, err
}
