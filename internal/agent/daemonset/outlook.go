package daemonset

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

const (
	// shutdownRequestTimeout bounds each request at shutdown, during which the node's next agent waits.
	shutdownRequestTimeout = 1500 * time.Millisecond
	// lateEventWindow is how long after the signal to stop the watch may still deliver the reason for it.
	lateEventWindow = time.Second
)

const (
	reasonDeleted          = "DaemonSet " + Name + " was deleted"
	reasonUnselected       = "DaemonSet " + Name + " no longer selects this node"
	reasonNamespaceDeleted = "the agent's namespace was deleted"
)

// Outlook is what follows an agent that is stopping. Its zero value is a plain restart.
type Outlook struct {
	// UninstallReason says why this node should no longer have the plugin. It is empty if it should.
	UninstallReason string
	// Successor is the agent that the DaemonSet's template will start, and Image is its image.
	Successor install.Successor
	Image     string
}

// Outlook says what follows this agent. Whenever in doubt, that is a restart. It takes a few seconds at
// most, and Run must keep going until it returns.
func (w *Watcher) Outlook() Outlook {
	if w.agent.Namespace == "" {
		return Outlook{}
	}
	daemonSet, known := w.latest()
	switch {
	case known && daemonSet.deleted:
		return Outlook{UninstallReason: reasonDeleted}
	case w.namespaceIsDeleted():
		return Outlook{UninstallReason: reasonNamespaceDeleted}
	case !known:
		return Outlook{}
	case w.leftOutBy(daemonSet):
		return Outlook{UninstallReason: reasonUnselected}
	}
	return Outlook{Successor: successor(w.ownBlueprint(), daemonSet.template), Image: daemonSet.template.image}
}

// latest asks the API server for the DaemonSet, and failing that goes by the watch.
func (w *Watcher) latest() (daemonSet state, known bool) {
	var live appsv1.DaemonSet
	err := w.get(kube.Target{Resource: kube.DaemonSets, Namespace: w.agent.Namespace, Name: Name}, &live)
	switch {
	case err == nil:
		return trim(&live), true
	case !w.belongs.Load():
		return state{}, false
	case apierrors.IsNotFound(err):
		return state{deleted: true}, true
	case !w.informer.HasSynced():
		return state{}, false
	}
	for deadline := time.Now().Add(lateEventWindow); ; time.Sleep(lateEventWindow / 20) {
		watched, exists := w.informer.Get(w.agent.Namespace, Name)
		if !exists {
			return state{deleted: true}, true
		}
		if time.Now().After(deadline) {
			return watched, true
		}
	}
}

// leftOutBy reports whether the DaemonSet is known not to select this node.
func (w *Watcher) leftOutBy(daemonSet state) bool {
	var node corev1.Node
	if err := w.get(kube.Target{Resource: kube.Nodes, Name: w.agent.Node}, &node); err != nil {
		w.log.Debug("the node's labels cannot be read", "error", err)
		return false
	}
	return !daemonSet.selects(&node)
}

// get makes one request at shutdown. Once the API server has let one time out, the rest are not made:
// together they could outlast a short grace period.
func (w *Watcher) get(target kube.Target, into runtime.Object) error {
	if w.serverIsSilent {
		return context.DeadlineExceeded
	}
	ctx, cancel := context.WithTimeout(context.Background(), shutdownRequestTimeout)
	defer cancel()
	err := w.client.Get(ctx, target, into)
	w.serverIsSilent = err != nil && ctx.Err() != nil
	return err
}
