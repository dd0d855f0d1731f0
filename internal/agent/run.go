package agent

import (
	"context"
	"errors"
	"log/slog"

	"github.com/mesh-capture/istio-cni/internal/agent/daemonset"
	"github.com/mesh-capture/istio-cni/internal/agent/enrol"
	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/agent/nscache"
	"github.com/mesh-capture/istio-cni/internal/agent/ownnode"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/logging"
	"github.com/mesh-capture/istio-cni/internal/mesh/exclusion"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// agent is two lists of parts. Two agents can overlap on a node during a rollout, so the parts that
// change the node run only while this one holds the node's lock. The others start at once, which lets a
// successor fill its caches while it waits, and they stop last, because an agent that is stopping still
// needs the DaemonSet's watch to learn why.
type agent struct {
	// observers only read and report.
	observers []part
	// controllers change the node or its pods.
	controllers []part

	settings  settings
	log       *slog.Logger
	health    *health
	socket    *socket
	mounts    *mountWatch
	pods      *podcache.Cache
	daemonSet *daemonset.Watcher
	node      *ownnode.Watcher
	taint     *startupTaint
	// ambient is nil while ambient mode is off.
	ambient *enrol.Controller
}

// run is the agent's whole life, which ends with ctx.
func run(ctx context.Context, s settings, loggers *logging.Loggers, hurry func()) error {
	log := loggers.Scope("cni-agent")
	log.Info("install-cni is starting", "version", version.String(), "node", s.nodeName, "backend", s.backend)
	if s.flags.entryTemplate != "" || s.flags.entryTemplateFile != "" {
		log.Warn("CNI_NETWORK_CONFIG and CNI_NETWORK_CONFIG_FILE have no effect; set EXCLUDE_NAMESPACES and the other variables instead")
	}
	if s.ambient.enabled && s.ambient.unsafeUpgrades {
		log.Warn("AMBIENT_DISABLE_SAFE_UPGRADE has no effect: a restart never takes the plugin off the node, and an uninstall always does")
	}
	kube.RouteLogs(loggers.ScopeAt("klog", "cni-agent"))
	a, err := newAgent(s, loggers, hurry)
	if err != nil {
		return err
	}
	return runSupported(ctx, a.ownNode, a.observers...)
}

// newAgent makes the parts and connects them. It opens the HTTP ports, and starts nothing.
func newAgent(s settings, loggers *logging.Loggers, hurry func()) (*agent, error) {
	s.install.Entry.LogLevel = loggers.LevelName("cni-plugin")
	log, metrics := loggers.Scope("cni-agent"), newMetrics()
	client := kube.New(s.install.Server, s.install.Credential)
	pods := podcache.New(client, s.allPods(), log)
	daemonSet := daemonset.New(client, daemonset.Agent{Namespace: s.install.Entry.PodNamespace, Pod: s.podName, Node: s.nodeName}, log)
	var namespaces *nscache.Cache
	exclusions := s.install.Entry.Exclusions
	if s.ambient.enabled || exclusions.Allows(exclusion.Namespace) {
		namespaces = nscache.New(client, nscache.Options{
			LabelKeys: s.ambient.config.Settings.Selectors.NamespaceKeys(), Exclusions: exclusions, Withdrawn: daemonSet.NamespacesWithdrawn,
		}, log)
	}
	handler := &handler{
		pods: pods, namespaces: namespaces, exclusions: exclusions,
		procDir: s.procDir, metrics: metrics, log: loggers.ScopeAt("cni-plugin", "cni-agent"),
	}
	a := &agent{
		settings:  s,
		log:       log,
		health:    newHealth(log, metrics),
		socket:    &socket{runDir: s.runDir(), handler: handler},
		pods:      pods,
		daemonSet: daemonSet,
		node:      ownnode.New(client, s.nodeName, log),
	}
	a.mounts = newMountWatch(s, a.health)
	a.taint = newStartupTaint(a, client)
	a.observers = []part{pods, a.daemonSet, a.node}
	if namespaces != nil {
		a.observers = append(a.observers, namespaces)
	}
	a.controllers = []part{newKeeper(a, handler, metrics), a.taint, partFunc(a.claimDirs)}

	if s.ambient.enabled {
		a.ambient = enrol.New(s.ambient.config, enrol.Agent{
			NodeName: s.nodeName, ProcDir: s.procDir, Client: client, Pods: pods, Namespaces: namespaces, Hurry: hurry,
			Metrics: metrics.registry, PublishStates: metrics.meshPods.Share(), Silenced: s.silenced, Log: loggers.ScopeAt("ambient", "cni-agent"),
		})
		a.health.ambientProblem = a.ambient.Problem
		handler.ambient, handler.reportReceivers = a.ambient, append(handler.reportReceivers, a.ambient.RecordReport)
		a.socket.handler = ambientHandler{handler, a.ambient}
		a.controllers = append(a.controllers, a.ambient)
	}

	if s.repairEnabled {
		repairLog, repairPods := loggers.ScopeAt("repair", "cni-agent"), pods
		// The plugin's lookups need every pod, so repair's selectors take a watch of their own.
		if options := s.repairPods(); options.Labels != "" || options.Fields != "" {
			repairPods = podcache.New(client, options, repairLog)
			a.observers = append(a.observers, repairPods)
		}
		controller := repair.New(s.repair, repair.Agent{
			NodeName: s.nodeName, ProcDir: s.procDir, RunDir: s.runDir(), Backend: s.backend, ExcludedNamespaces: s.install.Entry.ExcludeNamespaces,
			Exclusions: exclusions, Silenced: s.silenced, Namespaces: namespaces,
			Client: client, Pods: repairPods, PluginInstalled: a.health.installed, Metrics: metrics.registry, PublishStates: metrics.meshPods.Share(), Log: repairLog,
		})
		handler.reportReceivers = append(handler.reportReceivers, controller.RecordReport)
		a.controllers = append(a.controllers, controller)
	}
	servers, err := listenHTTP(s, a.health, metrics, log)
	a.observers = append(a.observers, servers...)
	return a, err
}

// ownNode keeps the node until ctx ends, the uninstall command takes it away, or the agent needs new mounts.
func (a *agent) ownNode(ctx context.Context) error {
	err := runSupported(ctx, a.runLocked, a.mounts, partFunc(a.confirmBinDir))
	if errors.Is(err, install.ErrUninstallRequested) {
		// To exit would have the kubelet restart us, and so install again.
		a.health.set(install.Status{Err: err})
		a.health.setMountProblem(nil) // the mounts are no longer watched
		<-ctx.Done()
	}
	select {
	case <-ctx.Done():
		return nil // a signal is no failure, whatever it interrupted
	default:
		return err
	}
}

// runLocked does everything that only one agent on a node may do at a time.
func (a *agent) runLocked(ctx context.Context) error {
	lock, err := install.Lock(ctx, a.settings.runDir(), a.standby())
	if errors.Is(err, context.Canceled) {
		return nil // whatever stopped this agent says why
	} else if err != nil {
		return err
	}
	defer lock.Close()

	// Istio's agent takes no lock, and two agents would undo each other's work.
	if a.settings.install.IstioAgentRuns() {
		if err := a.standByIstio(ctx); err != nil || ctx.Err() != nil {
			return err
		}
	}
	if err := a.keepNode(ctx); !errors.Is(err, install.ErrIstioAgentStarted) {
		return err
	}
	a.handOver(install.SuccessorIstio)
	if err := a.standByIstio(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	return errTakeBack
}

// keepNode runs the controllers, which can be done only once.
func (a *agent) keepNode(ctx context.Context) error {
	if a.ambient != nil {
		defer a.ambient.Close()
	}
	// The socket opens before the plugin is installed, and answers until the node has been put in order.
	defer a.socket.close()
	if err := a.socket.ensureListening(); err != nil {
		a.log.Error("the plugin cannot reach the agent, and will ask the API server", "error", err)
	}
	if err := runParts(ctx, a.controllers...); err != nil {
		if errors.Is(err, install.ErrUninstallRequested) {
			a.releasePods() // the command could remove the rules itself, but only this agent can tell ztunnel
		}
		return err
	}
	a.leave(errors.Is(context.Cause(ctx), errRemount))
	return nil
}
