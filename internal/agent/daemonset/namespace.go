package daemonset

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

// namespaceWatch follows the agent's own Namespace. When that is deleted, Kubernetes removes its pods before
// the DaemonSet, from 1.33 on, or in no particular order before that. So the agent is stopped while its
// DaemonSet looks well, and its service account may be gone already.
type namespaceWatch struct {
	// informer keeps whether the namespace is terminating.
	informer  *kube.Informer[bool]
	forbidden chan struct{}
}

func (w *Watcher) newNamespaceWatch(options kube.InformerOptions) *namespaceWatch {
	n := &namespaceWatch{forbidden: make(chan struct{})}
	refused := sync.OnceFunc(func() {
		w.log.Warn("the agent may not watch Namespace " + w.agent.Namespace + ", so deleting that would leave the entry on this node; helm upgrade restores ClusterRole istio-cni")
		close(n.forbidden)
	})
	options.Query = kube.Query{Resource: kube.Namespaces, Fields: "metadata.name=" + w.agent.Namespace}
	options.OnWatching = func() { w.log.Debug("watching Namespace " + w.agent.Namespace) }
	options.OnError = func(err error) {
		if apierrors.IsForbidden(err) && !n.informer.HasSynced() {
			refused()
		}
	}
	n.informer = kube.NewInformer(w.client.WithNamespaces(), options, func(namespace *corev1.Namespace) bool { return namespace.DeletionTimestamp != nil })
	return n
}

func (w *Watcher) runNamespaceWatch(ctx context.Context) error {
	return w.namespace.informer.RunUnlessRefused(ctx, w.namespace.forbidden, w.retryWindow)
}

// namespaceIsDeleted asks the API server, and failing that goes by the watch.
func (w *Watcher) namespaceIsDeleted() bool {
	watched := func() bool {
		terminating, _ := w.namespace.informer.Get("", w.agent.Namespace) // it outlasts this pod, so its absence says nothing
		return terminating
	}
	if watched() {
		return true
	}
	var live corev1.Namespace
	if err := w.get(kube.Target{Resource: kube.Namespaces, Name: w.agent.Namespace}, &live); err == nil {
		return live.DeletionTimestamp != nil
	}
	return watched()
}
