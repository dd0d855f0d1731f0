package agent

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/logging"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// standbyAfter outlasts a predecessor that is shutting down. One that stays longer is waiting for this
// pod to be ready, as in a rollout with maxSurge.
const standbyAfter = 15 * time.Second

var errPredecessor = errors.New("waiting for another agent on this node to stop")

type agent struct {
	settings
	log       *slog.Logger
	metrics   *metrics
	health    *health
	client    *kubeclient.Client
	pods      *podcache.Cache
	daemonSet *daemonSet
	handler   *handler
}

// run is the agent's whole life, which ends with ctx.
func run(ctx context.Context, s settings, loggers *logging.Loggers) error {
	s.install.Entry.LogLevel = loggers.LevelName("cni-plugin")
	a := &agent{settings: s, log: loggers.Scope("cni-agent"), metrics: newMetrics(), client: kubeclient.New(s.install.Credential)}
	a.health = newHealth(a.log, a.metrics)
	a.pods = podcache.New(a.client, podcache.Options{Node: s.repair.Node, Keys: s.repairPods.Keys}, a.log)
	a.daemonSet = newDaemonSet(a.client, s, a.log)
	a.handler = &handler{pods: a.pods, procDir: s.repair.ProcDir, metrics: a.metrics, log: loggers.ScopeAt("cni-plugin", "cni-agent")}
	a.log.Info("install-cni is starting", "version", version.String(), "node", s.repair.Node, "backend", s.repair.Backend)
	if s.entryTemplate != "" || s.entryTemplateFile != "" {
		a.log.Warn("CNI_NETWORK_CONFIG and CNI_NETWORK_CONFIG_FILE have no effect; set EXCLUDE_NAMESPACES and the other variables instead")
	}

	// These outlive the signal: the DaemonSet's watch may yet say why it came.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer stop()
	if err := a.serveHTTP(background, &tasks); err != nil {
		return err
	}
	tasks.Go(func() { a.pods.Run(background) })
	tasks.Go(func() { a.daemonSet.run(background) })
	a.handler.repair = a.newRepair(background, &tasks, loggers.ScopeAt("repair", "cni-agent"))

	err := a.keepNode(ctx)
	if errors.Is(err, install.ErrDismissed) {
		// To exit would have the kubelet restart us, and so install again.
		a.health.set(install.Status{Err: err})
		<-ctx.Done()
	}
	if ctx.Err() != nil {
		return nil // a signal is no failure, whatever it interrupted
	}
	return err
}

// keepNode does everything that only one agent on a node may do at a time.
func (a *agent) keepNode(ctx context.Context) error {
	start := time.Now()
	lock, err := install.Lock(ctx, a.install.Entry.RunDir, func() {
		if time.Since(start) < standbyAfter {
			a.health.set(install.Status{Err: errPredecessor})
		} else {
			a.health.standBy()
		}
	})
	if err != nil {
		return err
	}
	defer lock.Close()

	// Lookups are answered until the lock goes.
	socket := &socket{runDir: a.install.Entry.RunDir, handler: a.handler}
	defer socket.close()
	if err := socket.ensure(); err != nil {
		a.log.Error("the plugin cannot reach the agent, and will ask the API server", "error", err)
	}
	stopRepair := a.startRepair(ctx)
	err = install.New(a.install, a.log).Run(ctx, func(status install.Status) {
		if err := socket.ensure(); err != nil && status.Err == nil {
			status = install.Status{Err: err}
		}
		a.health.set(status)
	})
	stopRepair()
	if err != nil {
		return err
	}

	reason := a.daemonSet.gone()
	if reason == "" {
		a.log.Info("stopping; the plugin stays installed for the next agent")
		return nil
	}
	a.log.Info("uninstalling, because " + reason)
	if err := install.Uninstall(a.install, false, func(what string) { a.log.Info(what) }); err != nil {
		a.log.Error("uninstalling failed; run install-cni uninstall on this node", "error", err)
	}
	return nil
}

// newRepair returns nil if repair is off.
func (a *agent) newRepair(ctx context.Context, tasks *sync.WaitGroup, log *slog.Logger) *repair.Controller {
	if !a.repairEnabled {
		return nil
	}
	pods := a.pods
	// The plugin's lookups need every pod, so repair's selectors take a watch of their own.
	if a.repairPods.Labels != "" || a.repairPods.Fields != "" {
		pods = podcache.New(a.client, a.repairPods, log)
		tasks.Go(func() { pods.Run(ctx) })
	}
	return repair.New(a.repair, a.client, pods, a.health.installed, a.metrics.registry, log)
}

func (a *agent) startRepair(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	if a.handler.repair != nil {
		running.Go(func() { a.handler.repair.Run(ctx) })
	}
	return func() {
		cancel()
		running.Wait()
	}
}
