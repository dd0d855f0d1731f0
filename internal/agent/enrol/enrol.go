// Package enrol puts a node's ambient pods in the mesh, keeps them there, and takes them out.
//
// An enrolled pod has four things: rules in its network namespace, its addresses in the node's probe set, a
// proxy in ztunnel, and the annotation that tells istiod so. The plugin's ADD asks for them in a new sandbox
// (plugin.go). Everything else is level-triggered: a check (check.go) observes one pod and does what a pure
// function decides (decide.go). The annotation is only ever a report, written from a queue of its own
// (annotate.go), so a slow API server delays no pod's capture.
package enrol

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/util/workqueue"

	"github.com/mesh-capture/istio-cni/internal/agent/hostprobe"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/agent/nscache"
	"github.com/mesh-capture/istio-cni/internal/agent/pause"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/podevents"
	"github.com/mesh-capture/istio-cni/internal/agent/podgauge"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/agent/ztunnel"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
)

const (
	// workers is how many pods are checked at once, and how many are annotated.
	workers = 4
	// openRetry is the pause before another try at the node's namespace and ztunnel's socket.
	openRetry = 5 * time.Second
	// eventSource is the component that enrolment's Events name.
	eventSource = "cni-ambient"
)

// Config is ambient mode's settings.
type Config struct {
	Settings ambient.Settings
	Host     hostprobe.Config
	// ZtunnelSocket is where ztunnel connects.
	ZtunnelSocket string
	// ReconcileOnStart brings the rules that an earlier agent wrote into line with these settings.
	// Without it, a change to DNS or IPv6 capture waits until the pod's own settings change or its rules are damaged.
	ReconcileOnStart bool
	// Interval is how often every ambient pod's namespace and rules are checked.
	Interval time.Duration
}

// Agent is what the agent gives enrolment: settings of its own, and what its parts share.
type Agent struct {
	NodeName string
	// ProcDir is the node's /proc, through which running pods' namespaces are found.
	ProcDir string
	Client  *kube.Client
	// Pods must have been given the Config's Settings.
	Pods       *podcache.Cache
	Namespaces *nscache.Cache
	Silenced   mesh.Silenced
	Metrics    prometheus.Registerer
	// PublishStates is enrolment's share of the gauge of mesh pods.
	PublishStates func(podgauge.Counts)
	// Hurry is called as a pod's enrolment begins.
	Hurry func()
	Log   *slog.Logger
}

// Controller enrols one node's pods. Only one may run on a node at a time.
type Controller struct {
	config  Config
	agent   Agent
	log     *slog.Logger
	metrics metrics
	roster  roster
	scanner *procscan.Shared
	events  *podevents.Sender

	// checks and annotations hold pods' UIDs.
	checks, annotations workqueue.TypedRateLimitingInterface[string]

	// surveyed is closed once the running pods have been found. host and ztunnel are set before that.
	surveyed chan struct{}
	host     *hostprobe.Node
	ztunnel  *ztunnel.Server
	// stopZtunnel closes ztunnel's socket and waits for that. The socket outlives Run, for ReleaseAll.
	stopZtunnel func()
	// waitingFor is why surveyed is still open.
	waitingFor atomic.Pointer[error]
	// releasing is set once ReleaseAll has begun, after which no pod is enrolled.
	releasing atomic.Bool
}

// New returns a controller, which Run starts.
func New(config Config, agent Agent) *Controller {
	config.Host.Log = agent.Log
	c := &Controller{
		config: config, agent: agent, log: agent.Log,
		scanner:     procscan.NewShared(agent.ProcDir, func(err error) { agent.Log.Error("running pods cannot be enrolled or checked", "error", err) }),
		events:      podevents.NewSender(agent.Client, eventSource, agent.NodeName, agent.Log),
		checks:      newQueue(100*time.Millisecond, config.Interval),
		annotations: newQueue(100*time.Millisecond, 10*time.Second),
		surveyed:    make(chan struct{}),
	}
	c.metrics = newMetrics(c)
	c.roster = roster{members: map[string]*member{}, publish: c.metrics.publish}
	c.waitingFor.Store(new(errors.New("ambient mode is waiting for the API server to list the node's pods and the namespaces")))
	return c
}

func newQueue(firstRetry, lastRetry time.Duration) workqueue.TypedRateLimitingInterface[string] {
	return workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstRetry, lastRetry))
}

// Run keeps the node's pods enrolled until ctx ends. It leaves them so, for the next agent.
func (c *Controller) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer c.checks.ShutDown()
	defer c.annotations.ShutDown()

	if !c.open(ctx) {
		return nil
	}
	running.Go(func() { _ = c.host.Run(ctx) }) // it returns only nil
	running.Go(func() { c.events.Run(ctx) })
	if listed, err := c.follow(ctx); !listed {
		return err
	}
	if c.survey(ctx); ctx.Err() != nil {
		return nil
	}
	c.ztunnel.Start()
	close(c.surveyed)

	for range workers {
		running.Go(func() { c.work(ctx, c.checks, c.check) })
		running.Go(func() { c.work(ctx, c.annotations, c.annotate) })
	}
	interval := time.NewTicker(c.config.Interval)
	defer interval.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-interval.C:
			c.checkEach(c.roster.askToVerify())
		}
	}
}

// open takes hold of the node's namespace and ztunnel's socket. It tries until ctx ends, because the agent
// must go on serving the node's other pods meanwhile.
func (c *Controller) open(ctx context.Context) (opened bool) {
	listing := c.waitingFor.Load()
	for {
		err := c.tryOpen()
		if err == nil {
			c.waitingFor.Store(listing)
			return true
		}
		if previous := c.waitingFor.Swap(&err); (*previous).Error() != err.Error() {
			c.log.Error("ambient mode cannot start", "error", err)
		}
		if !pause.For(ctx, openRetry) {
			return false
		}
	}
}

func (c *Controller) tryOpen() error {
	host, err := hostprobe.Open(c.config.Host)
	if err != nil {
		return err
	}
	server, err := ztunnel.Listen(c.config.ZtunnelSocket, ztunnel.Options{Log: c.log, Alive: c.isAlive, Changed: c.ztunnelChanged})
	if err != nil {
		host.Close()
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Run(ctx); err != nil {
			c.log.Error("ztunnel's socket has closed; restart this pod", "error", err)
		}
	})
	c.host, c.ztunnel, c.stopZtunnel = host, server, func() { stop(); serving.Wait() }
	return nil
}

// follow subscribes to the pods and the namespaces, and waits for the first list of each.
func (c *Controller) follow(ctx context.Context) (listed bool, err error) {
	pods, err := c.agent.Pods.Subscribe(ctx, podcache.Subscriber{
		Changed: func(pod *podcache.Pod) {
			c.metrics.countWatchEvent(c.roster.update(pod))
			c.checks.Add(pod.Metadata.UID)
		},
		Deleted: func(pod *podcache.Pod) {
			c.metrics.countWatchEvent(podDeleted)
			c.roster.markDeleted(pod.Metadata.UID)
			c.checks.Add(pod.Metadata.UID)
		},
	})
	if err != nil {
		return false, err
	}
	namespaces, err := c.agent.Namespaces.Subscribe(ctx, func(name string) { c.checkEach(c.roster.inNamespace(name)) })
	if err != nil {
		return false, err
	}
	for _, synced := range []<-chan struct{}{pods, namespaces} {
		select {
		case <-ctx.Done():
			return false, nil
		case <-synced:
		}
	}
	return true, nil
}

func (c *Controller) checkEach(uids []string) {
	for _, uid := range uids {
		c.checks.Add(uid)
	}
}

func (c *Controller) ztunnelChanged(uid string) {
	if uid != "" {
		c.checks.Add(uid)
	} else {
		c.checkEach(c.roster.ambientUIDs())
	}
}

// work does a job for each pod that a queue hands out, and has a failed one tried again, later each time.
func (c *Controller) work(ctx context.Context, queue workqueue.TypedRateLimitingInterface[string], job func(context.Context, *member) error) {
	for {
		uid, shutDown := queue.Get()
		if shutDown || ctx.Err() != nil {
			return
		}
		if m := c.roster.get(uid); m != nil && job(ctx, m) != nil {
			queue.AddRateLimited(uid)
		} else {
			queue.Forget(uid)
		}
		queue.Done(uid)
	}
}

// Close lets go of every namespace and of ztunnel, which changes nothing for any pod. Run, and every call
// from the plugin, must have returned.
func (c *Controller) Close() {
	if c.host == nil {
		return
	}
	c.stopZtunnel()
	for _, m := range c.roster.all() {
		if m.sandbox != nil {
			m.sandbox.netns.Close()
		}
	}
	c.host.Close()
}
