package agent

import (
	"context"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

const (
	daemonSetName = "istio-cni-node"
	// lastLook bounds each request at shutdown, during which the node's next agent waits.
	lastLook = 1500 * time.Millisecond
	// lateEvent is how long after the signal the watch may still explain it.
	lateEvent = time.Second
	// roleLag is how long a refused watch is retried.
	roleLag = 30 * time.Second
)

type daemonSetObject struct {
	Metadata struct{ DeletionTimestamp string }
	Spec     struct{ Template struct{ Spec placement } }
}

// daemonSet tells an uninstall from a restart. It watches from start-up because an open watch outlives
// the RBAC that helm uninstall deletes, while a request made at shutdown would be refused.
type daemonSet struct {
	client          *kubeclient.Client
	namespace, node string
	log             *slog.Logger

	mu sync.Mutex
	// ours is whether this agent is known to belong to it; to any other, its absence means nothing.
	ours bool
	// latest is nil if the DaemonSet is absent, which counts only once known is set.
	latest *daemonSetObject
	known  bool
	// giveUp ends the watch.
	giveUp context.CancelFunc
	denied bool
}

func newDaemonSet(client *kubeclient.Client, s settings, log *slog.Logger) *daemonSet {
	return &daemonSet{
		client: client, namespace: s.install.Entry.PodNamespace, node: s.repair.Node, log: log,
		ours: strings.HasPrefix(s.podName, netconf.AgentPodPrefix),
	}
}

const keepsEntry = ", so the entry stays on this node when the agent stops; to uninstall, run `install-cni uninstall` in each agent pod first"

func (d *daemonSet) run(ctx context.Context) {
	if d.namespace == "" {
		d.log.Warn("POD_NAMESPACE is not set" + keepsEntry)
		return
	}
	ctx, d.giveUp = context.WithCancel(ctx)
	defer d.giveUp()
	query := kubeclient.Query{Path: kubeclient.Path(kubeclient.Apps, d.namespace, "daemonsets"), Fields: "metadata.name=" + daemonSetName}
	kubeclient.Follow(ctx, d.client, query, d)
}

func (d *daemonSet) Replace(all []daemonSetObject) {
	if len(all) == 0 {
		d.see(nil)
	} else {
		d.see(&all[0])
	}
}

func (d *daemonSet) Update(object daemonSetObject) { d.see(&object) }
func (d *daemonSet) Delete(daemonSetObject)        { d.see(nil) }

func (d *daemonSet) see(object *daemonSetObject) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ours = d.ours || object != nil; !d.ours && !d.known {
		d.log.Warn("there is no DaemonSet " + d.namespace + "/" + daemonSetName + keepsEntry)
	}
	d.latest, d.known = object, true
}

func (d *daemonSet) Failed(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		level := slog.LevelDebug
		if d.denied {
			level, d.denied = slog.LevelInfo, false
		}
		d.log.Log(context.Background(), level, "watching DaemonSet "+d.namespace+"/"+daemonSetName)
	}
	if kubeclient.Code(err) != http.StatusForbidden || d.known {
		return
	}
	// A role made with the DaemonSet can lag behind it, but one that is missing for long is Istio's
	// chart, under which an idle agent must not keep asking.
	if !d.denied {
		d.denied = true
		d.log.Warn("the agent may not watch DaemonSet " + d.namespace + "/" + daemonSetName + keepsEntry)
		time.AfterFunc(roleLag, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			if !d.known {
				d.giveUp()
			}
		})
	}
}

// gone says why this node should no longer have the plugin. It is empty for a restart, and whenever in doubt.
func (d *daemonSet) gone() string {
	if d.namespace == "" {
		return ""
	}
	var fresh daemonSetObject
	switch err := d.get(kubeclient.Path(kubeclient.Apps, d.namespace, "daemonsets", daemonSetName), &fresh); {
	case err == nil:
		return d.judge(&fresh)
	case kubeclient.Code(err) == http.StatusNotFound:
		d.see(nil)
	}
	for deadline := time.Now().Add(lateEvent); ; time.Sleep(lateEvent / 20) {
		d.mu.Lock()
		latest, watched := d.latest, d.known && d.ours
		d.mu.Unlock()
		if !watched {
			return ""
		}
		if latest == nil || time.Now().After(deadline) {
			return d.judge(latest)
		}
	}
}

func (d *daemonSet) judge(object *daemonSetObject) string {
	if object == nil || object.Metadata.DeletionTimestamp != "" {
		return "DaemonSet " + daemonSetName + " was deleted"
	}
	var node struct {
		Metadata struct{ Labels map[string]string }
	}
	if err := d.get(kubeclient.Path(kubeclient.Core, "", "nodes", d.node), &node); err != nil {
		d.log.Debug("the node's labels cannot be read", "error", err)
	} else if !object.Spec.Template.Spec.selects(d.node, node.Metadata.Labels) {
		return "DaemonSet " + daemonSetName + " no longer selects this node"
	}
	return ""
}

func (d *daemonSet) get(path string, out any) error {
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	return d.client.Get(ctx, path, out)
}
