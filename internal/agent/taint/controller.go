package taint

import (
	"context"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/agent/ownnode"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const (
	// installPollInterval is how often a tainted node's agent asks itself whether the plugin is installed yet.
	installPollInterval = 50 * time.Millisecond
	// releaseTimeout bounds the removal at shutdown, which comes out of the pod's grace period.
	releaseTimeout = 1500 * time.Millisecond
)

// Controller removes the taint from the agent's own node whenever the node has it and the plugin is
// installed. While the node has no such taint it makes no request.
type Controller struct {
	Key, NodeName string
	Client        *kube.Client
	Node          *ownnode.Watcher
	// PluginInstalled reports whether a pod that started now would be captured.
	PluginInstalled func() bool
	Log             *slog.Logger
}

// Run works until ctx ends, and retries every failure.
func (c *Controller) Run(ctx context.Context) error {
	changed := make(chan struct{}, 1)
	err := c.Node.Subscribe(ctx, func(ownnode.Node) {
		select {
		case changed <- struct{}{}:
		default: // one wake-up covers any number of changes
		}
	})
	if err != nil {
		return err
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
			c.removeOnceInstalled(ctx)
		}
	}
}

func (c *Controller) tainted() bool {
	node, _ := c.Node.Get()
	return Has(node.Taints, c.Key)
}

func (c *Controller) removeOnceInstalled(ctx context.Context) {
	attempt := func() error {
		// Each attempt asks again, since the plugin may have been lost while the API server was refusing.
		if !c.awaitPlugin(ctx) {
			return nil
		}
		removed, err := Remove(ctx, c.Client, c.NodeName, c.Key)
		if removed {
			c.Log.Info("removed the start-up taint " + c.Key + ", since the plugin is installed")
		}
		return err
	}
	failures, logged := 0, ""
	_ = kube.Retry(ctx, attempt, func(err error) bool { // it fails only when ctx ends
		// One failure is no news: a new node's other taints come and go while we remove ours.
		failures++
		if failures > 1 && err.Error() != logged {
			logged = err.Error()
			c.Log.Warn("pods cannot be scheduled on this node yet", "error", withRemedy(err))
		}
		return true
	})
}

// awaitPlugin returns true once the plugin is installed, or false if there is no longer anything to do.
func (c *Controller) awaitPlugin(ctx context.Context) bool {
	for ctx.Err() == nil && c.tainted() {
		if c.PluginInstalled() {
			return true
		}
		time.Sleep(installPollInterval)
	}
	return false
}

func withRemedy(err error) error {
	if apierrors.IsForbidden(err) {
		return remedy.Wrap(err, "run helm upgrade with startupTaint.enabled=true and this key as startupTaint.key, which grants the right")
	}
	return err
}

// Release removes the taint from a node that the agent is leaving for good, installed or not. It is what
// frees a node that the DaemonSet stops selecting. In an uninstall the agent's rights may be gone by now,
// and Sweep does the job.
func (c *Controller) Release() {
	if !c.tainted() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	err := kube.Retry(ctx, func() error {
		_, err := Remove(ctx, c.Client, c.NodeName, c.Key)
		return err
	}, func(err error) bool { return !apierrors.IsForbidden(err) && !apierrors.IsUnauthorized(err) })
	if err != nil {
		c.Log.Warn("the start-up taint is still on this node", "error", remedy.Wrap(err, "if the uninstall does not remove it, run %s", RemoveByHand(c.NodeName, c.Key)))
		return
	}
	c.Log.Info("removed the start-up taint " + c.Key + ", since no agent will")
}
