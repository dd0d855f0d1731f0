// Package podcache mirrors the pods of one node, keeping only what capture and repair read.
package podcache

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// Options says which pods to keep.
type Options struct {
	Node string
	// Fields and Labels are further selectors, which the API server evaluates.
	Fields, Labels string
	Keys           Keys
}

func (o Options) query() kubeclient.Query {
	fields := strings.TrimSuffix("spec.nodeName="+o.Node+","+o.Fields, ",")
	return kubeclient.Query{Path: kubeclient.Path(kubeclient.Core, "", "pods"), Fields: fields, Labels: o.Labels}
}

// Cache is safe for concurrent use. The pods that it returns are shared, and must not be changed.
type Cache struct {
	client  *kubeclient.Client
	options Options
	log     *slog.Logger
	changed chan struct{}

	mu sync.Mutex
	// pods is keyed by namespace/name, and is nil until the first list.
	pods  map[string]*Pod
	stale bool
}

// New returns an empty cache, which Run fills.
func New(client *kubeclient.Client, options Options, log *slog.Logger) *Cache {
	return &Cache{client: client, options: options, log: log, changed: make(chan struct{}, 1)}
}

// Run follows the API server until ctx ends.
func (c *Cache) Run(ctx context.Context) {
	kubeclient.Follow(ctx, c.client, c.options.query(), mirror{c})
}

// List reads the node's pods once, in order of namespace and name.
func List(ctx context.Context, client *kubeclient.Client, options Options) ([]*Pod, error) {
	all, err := kubeclient.List[decoded](ctx, client, options.query())
	var pods []*Pod
	for _, d := range all {
		pods = append(pods, new(d.keep(options.Keys)))
	}
	return pods, err
}

// Changed holds a signal whenever the pods differ from when it was last received.
func (c *Cache) Changed() <-chan struct{} { return c.changed }

// All returns the pods, and whether they have been listed yet. A pod that changes gets a new pointer.
func (c *Cache) All() ([]*Pod, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.pods)), c.pods != nil
}

// Get returns a pod from the cache, or else from the API server.
func (c *Cache) Get(ctx context.Context, ref agentapi.PodRef) (*Pod, error) {
	if ref.Namespace == "" || ref.Name == "" {
		return nil, fmt.Errorf("%q does not name a pod; write it as NAMESPACE/POD", ref)
	}
	c.mu.Lock()
	cached := c.pods[ref.String()]
	c.mu.Unlock()
	// Without a UID the cached pod could be a predecessor, so it is only a last resort.
	if cached != nil && ref.UID != "" && cached.Is(ref.UID) {
		return cached, nil
	}
	var live decoded
	err := c.client.Get(ctx, kubeclient.Path(kubeclient.Core, ref.Namespace, "pods", ref.Name), &live)
	switch {
	case err != nil && kubeclient.Code(err) == 0 && cached != nil && ref.UID == "" && !cached.Over:
		return cached, nil
	case err != nil:
		return nil, fmt.Errorf("get pod %s: %w", ref, err)
	case !live.Is(ref.UID):
		return nil, fmt.Errorf("pod %s has UID %s, not %s: it was replaced", ref, live.Metadata.UID, ref.UID)
	}
	return new(live.keep(c.options.Keys)), nil
}

// mirror keeps the writing half out of Cache's methods.
type mirror struct{ *Cache }

func (m mirror) Replace(all []decoded) {
	pods := make(map[string]*Pod, len(all))
	for _, d := range all {
		pods[d.Ref().String()] = new(d.keep(m.options.Keys))
	}
	m.change(func() { m.pods = pods })
	m.log.Info("listed the node's pods", "node", m.options.Node, "pods", len(pods))
}

func (m mirror) Update(d decoded) {
	m.change(func() { m.pods[d.Ref().String()] = new(d.keep(m.options.Keys)) })
}

func (m mirror) Delete(d decoded) {
	m.change(func() { delete(m.pods, d.Ref().String()) })
}

func (m mirror) Failed(err error) {
	switch {
	case err != nil && !m.stale:
		m.log.Warn("the node's pods cannot be watched; lookups and repair use what is cached until they can", "error", err)
	case err == nil && m.stale:
		m.log.Info("the node's pods are watched again")
	}
	m.stale = err != nil
}

func (m mirror) change(apply func()) {
	m.mu.Lock()
	apply()
	m.mu.Unlock()
	select {
	case m.changed <- struct{}{}:
	default:
	}
}
