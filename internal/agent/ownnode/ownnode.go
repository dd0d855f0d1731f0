// Package ownnode follows the Node object of the node that the agent runs on. The installer learns from
// it which container runtime the node has, and the start-up taint's controller which taints.
package ownnode

import (
	"context"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

// forbiddenRetryWindow is how long a forbidden first list is retried. A role that is created with the
// DaemonSet can lag behind it, but one that stays missing will not come.
const forbiddenRetryWindow = 30 * time.Second

// Node is what is kept of the Node object.
type Node struct {
	// Runtime is the container runtime as the kubelet reports it, such as containerd://2.1.4.
	Runtime string
	Taints  []corev1.Taint
}

// Watcher keeps a copy of one Node, and is safe for concurrent use.
type Watcher struct {
	name      string
	informer  *kube.Informer[Node]
	forbidden chan struct{}
	required  bool
}

// New returns a watcher of the named node, which Run starts.
func New(client *kube.Client, name string, log *slog.Logger) *Watcher {
	w := &Watcher{name: name, forbidden: make(chan struct{})}
	refused := sync.OnceFunc(func() {
		log.Warn("the agent may not watch Node " + name + "; helm upgrade restores ClusterRole istio-cni")
		close(w.forbidden)
	})
	w.informer = kube.NewInformer(client, kube.InformerOptions{
		Query: kube.Query{Resource: kube.Nodes, Fields: "metadata.name=" + name},
		OnError: func(err error) {
			if apierrors.IsForbidden(err) && !w.informer.HasSynced() {
				refused()
			}
		},
	}, func(node *corev1.Node) Node {
		return Node{Runtime: node.Status.NodeInfo.ContainerRuntimeVersion, Taints: node.Spec.Taints}
	})
	return w
}

// Require makes Run keep asking however long it is refused, for a part that cannot work without the
// node. Call it before Run.
func (w *Watcher) Require() { w.required = true }

// Run watches until ctx ends. Unless Require was called, it returns early if the agent may not watch, so
// that an idle agent does not keep asking. Neither case is an error.
func (w *Watcher) Run(ctx context.Context) error {
	if w.required {
		return w.informer.Run(ctx)
	}
	return w.informer.RunUnlessRefused(ctx, w.forbidden, forbiddenRetryWindow)
}

// Synced is closed once Get has an answer from the API server.
func (w *Watcher) Synced() <-chan struct{} { return w.informer.Synced() }

// Refused is closed if the API server refused the first list.
func (w *Watcher) Refused() <-chan struct{} { return w.forbidden }

// Get returns the node, unless the API server has not answered yet or has no such node.
func (w *Watcher) Get() (node Node, found bool) { return w.informer.Get("", w.name) }

// Subscribe calls changed with the node as it is now, and again after each change, until ctx ends.
func (w *Watcher) Subscribe(ctx context.Context, changed func(Node)) error {
	_, err := w.informer.Subscribe(ctx, kube.Subscriber[Node]{Changed: changed})
	return err
}
