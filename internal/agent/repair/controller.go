package repair

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

const (
	// Nothing announces a sandbox, and validation gives up after 5 s, so a pod that has just changed
	// and has none is looked for often. One that stays so is waiting for a volume or the like.
	eagerPoll = 250 * time.Millisecond
	eagerFor  = 30 * time.Second
	slowPoll  = 2 * time.Second
	// rest separates two passes, so that a burst of changes shares one scan of the node's processes.
	rest = 100 * time.Millisecond
)

// tracked is what is remembered of a pod, by UID: a successor with the same name starts afresh.
type tracked struct {
	pod     *podcache.Pod
	changed time.Time
	// due is when to look again before the next round; zero is never.
	due time.Time
	// warned is whether the pod's warnings have been sent since it last changed.
	warned bool
	said   []string

	// The rest start again when the state or the sandbox changes, at since.
	state     State
	sandbox   string
	since     time.Time
	saidSince []string
	failures  int
	retry     time.Time
	// settled is whether there is no more to try.
	settled bool
}

// Controller checks the pods of a cache.
type Controller struct {
	config    Config
	client    *kubeclient.Client
	cache     *podcache.Cache
	installed func() bool
	metrics   metrics
	events    *recorder
	log       *slog.Logger

	pods map[string]*tracked
	// deletions has the recent ones of each workload.
	deletions map[string][]time.Time
	blind     bool

	mu sync.Mutex
	// hostBackend is the plugin's latest choice for an ordinary pod.
	hostBackend netfilter.Backend
	// reported has the UIDs that the plugin has just captured.
	reported map[string]time.Time
}

// New returns a controller. installed reports whether a new pod would be captured.
func New(config Config, client *kubeclient.Client, cache *podcache.Cache, installed func() bool, registry prometheus.Registerer, log *slog.Logger) *Controller {
	return &Controller{
		config: config, client: client, cache: cache, installed: installed, log: log,
		metrics: newMetrics(registry, config.Mode),
		events:  &recorder{client, config.Node, log, make(chan event, eventQueue)},
		pods:    map[string]*tracked{}, deletions: map[string][]time.Time{}, reported: map[string]time.Time{},
	}
}

// Heard takes the plugin's report of an ADD. It may be called at any time.
func (c *Controller) Heard(r agentapi.Report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.HostBackend != "" {
		c.hostBackend = netfilter.Backend(r.HostBackend)
	}
	for uid, at := range c.reported {
		if time.Since(at) > eagerFor {
			delete(c.reported, uid)
		}
	}
	if r.Result == agentapi.Captured {
		c.reported[r.Pod.UID] = time.Now()
	}
}

func (c *Controller) justCaptured(uid string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.reported[uid]) < eagerFor
}

// Run checks each pod when it appears or changes, and all of them at every interval, until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { c.events.run(ctx) })
	var round time.Time
	for {
		all := !time.Now().Before(round)
		if all {
			round = time.Now().Add(c.config.Interval)
		}
		next := c.pass(ctx, all, round)
		time.Sleep(rest)
		select {
		case <-ctx.Done():
			return
		case <-c.cache.Changed():
		case <-time.After(time.Until(next)):
		}
	}
}

// pass checks the pods that are due, and returns when the next one is, or latest.
func (c *Controller) pass(ctx context.Context, all bool, latest time.Time) time.Time {
	if !c.track() {
		return latest
	}
	c.forgetOldDeletions()
	index := sync.OnceValue(c.scan)
	// Starting pods go first: their validation is counting down.
	for _, starting := range []bool{true, false} {
		for _, t := range c.pods {
			if ctx.Err() == nil && t.pod.Starting == starting && (all || !t.due.IsZero() && !time.Now().Before(t.due)) {
				t.due = time.Time{}
				c.check(ctx, t, index)
			}
		}
	}
	counts := map[State]int{}
	for _, t := range c.pods {
		counts[t.state]++
		if !t.due.IsZero() && t.due.Before(latest) {
			latest = t.due
		}
	}
	c.metrics.publish(counts)
	if all {
		c.config.outsiders().keepOnly(c.pods)
	}
	return latest
}

// track follows the cache, and reports whether it has been filled yet.
func (c *Controller) track() bool {
	pods, listed := c.cache.All()
	current := make(map[string]*tracked, len(pods))
	for _, pod := range pods {
		t := c.pods[pod.Metadata.UID]
		if t == nil {
			t = &tracked{}
		}
		if t.pod != pod {
			t.pod, t.changed, t.due, t.warned = pod, time.Now(), time.Now(), false
		}
		current[pod.Metadata.UID] = t
	}
	c.pods = current
	return listed
}

// scan returns nil where the node's processes cannot be seen, which only InPlace relies on.
func (c *Controller) scan() *procscan.Index {
	index, err := procscan.Scan(c.config.ProcDir)
	if err != nil && !c.blind && c.config.Mode == InPlace {
		c.log.Error("pods cannot be repaired", "error", err)
	}
	c.blind = err != nil
	return index
}

// say sends an Event once in the pod's life.
func (c *Controller) say(t *tracked, reason, message string) {
	c.once(&t.said, event{pod: t.pod.Ref(), reason: reason, message: message})
}

// sayAfresh sends an Event once each time that the pod loses its capture.
func (c *Controller) sayAfresh(t *tracked, reason, message string) {
	c.once(&t.saidSince, event{pod: t.pod.Ref(), reason: reason, message: message, occasion: t.since.String()})
}

func (c *Controller) once(said *[]string, e event) {
	if name := e.name(); !slices.Contains(*said, name) {
		*said, e.at = append(*said, name), time.Now()
		c.events.record(e)
	}
}
