// Package nscache keeps the cluster's Namespaces for the agent's parts, trimmed to what they read. The agent
// has one only while ambient mode is on or Namespaces may set exclusions.
package nscache

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/exclusion"
)

const (
	// catchUpTime outlasts the pause between two tries at a watch, and the list that may follow.
	catchUpTime = time.Minute
	// confirmTimeout is how long Exclusions waits for the API server. It frees a worker of repair's, and
	// answers the plugin before that takes the agent for stuck.
	confirmTimeout = 800 * time.Millisecond
)

// Options say what to keep.
type Options struct {
	LabelKeys []string
	// Exclusions says whether a Namespace's count. If not, only their keys are kept, for a warning.
	Exclusions exclusion.Policy
	// Withdrawn reports whether they have stopped counting since the agent was given that Policy.
	Withdrawn func() bool
}

// Cache follows every Namespace with one watch. It is safe for concurrent use, and what it hands out must not be changed.
type Cache struct {
	client    *kube.Client
	options   Options
	informer  *kube.Informer[named]
	labelSets labelSets
	// stale is set while the watch is broken, and recoveredAt is when it last stopped being so.
	stale       atomic.Bool
	recoveredAt atomic.Pointer[time.Time]
}

type named struct {
	name string
	mesh.Namespace
}

// New returns an empty cache, which Run fills.
func New(client *kube.Client, options Options, log *slog.Logger) *Cache {
	c := &Cache{client: client.WithNamespaces(), options: options}
	c.informer = kube.NewInformer(c.client, kube.InformerOptions{
		Query: kube.Query{Resource: kube.Namespaces},
		OnError: func(err error) {
			if !c.stale.Swap(true) {
				log.Warn("the namespaces cannot be watched; the agent needs get, list and watch on them for ambient mode and for their exclusions", "error", err)
			}
		},
		OnWatching: func() {
			if c.stale.Load() {
				c.recoveredAt.Store(new(time.Now()))
				c.stale.Store(false)
				log.Info("the namespaces are watched again")
			}
		},
	}, c.trim)
	return c
}

// Run follows the API server until ctx ends.
func (c *Cache) Run(ctx context.Context) error { return c.informer.Run(ctx) }

func (c *Cache) trim(whole *corev1.Namespace) named {
	return named{whole.Name, mesh.Namespace{
		Labels:      c.labelSets.share(mesh.CopyKeys(nil, whole.Labels, c.options.LabelKeys)),
		Annotations: c.options.Exclusions.KeepOfNamespace(whole.Annotations),
	}}
}

// Subscribe tells of each Namespace that is added or changed, until ctx ends. The channel is closed after the first list.
func (c *Cache) Subscribe(ctx context.Context, changed func(name string)) (synced <-chan struct{}, err error) {
	return c.informer.Subscribe(ctx, kube.Subscriber[named]{Changed: func(ns named) { changed(ns.name) }})
}

// Cached never waits. A nil Cache has nothing.
func (c *Cache) Cached(name string) (_ mesh.Namespace, found bool) {
	if c == nil {
		return mesh.Namespace{}, false
	}
	ns, found := c.informer.Get("", name)
	return ns.Namespace, found
}

// Get prefers the cache.
func (c *Cache) Get(ctx context.Context, name string) (mesh.Namespace, error) {
	if namespace, found := c.Cached(name); found {
		return namespace, nil
	}
	return c.Read(ctx, name)
}

// Exclusions returns a Namespace's annotations for a sidecar's rules, which cannot be put right later, so it
// fails sooner than answer from a cache that may be behind. podIsCached is whether the watch of pods has
// delivered the pod. If not, this watch may have missed an edit a moment earlier.
func (c *Cache) Exclusions(ctx context.Context, name string, podIsCached bool) (map[string]string, error) {
	if c.options.Withdrawn() {
		return nil, nil
	}
	if cached, found := c.Cached(name); found && podIsCached && !c.RecentOutage() {
		return cached.Annotations, nil
	}
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	latest, err := c.Read(ctx, name)
	return latest.Annotations, err
}

// RecentOutage reports whether the cache may have missed a change. That goes for the pods' cache too, whose
// watch shares this one's connection, and comes back at a time of its own.
func (c *Cache) RecentOutage() bool {
	if c.stale.Load() {
		return true
	}
	recoveredAt := c.recoveredAt.Load()
	return recoveredAt != nil && time.Since(*recoveredAt) < catchUpTime
}

// Read asks the API server.
func (c *Cache) Read(ctx context.Context, name string) (mesh.Namespace, error) {
	var whole corev1.Namespace
	if err := c.client.Get(ctx, kube.Target{Resource: kube.Namespaces, Name: name}, &whole); err != nil {
		return mesh.Namespace{}, fmt.Errorf("get namespace %s: %w", name, err)
	}
	return c.trim(&whole).Namespace, nil
}
