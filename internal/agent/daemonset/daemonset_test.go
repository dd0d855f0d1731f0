package daemonset

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

// fixture is a DaemonSet with a Watcher that logs to the node's file "log".
type fixture struct {
	*testagent.Node
	proxy   *testkube.Proxy
	watcher *Watcher
}

func newFixture(t *testing.T, n *testagent.Node, minWatchTimeout time.Duration) *fixture {
	t.Parallel()
	n.CreateDaemonSet()
	proxy := n.UseProxy()
	file, err := os.Create(n.Path("log"))
	n.Must(err)
	t.Cleanup(func() { file.Close() })
	log := slog.New(slog.NewTextHandler(file, &slog.HandlerOptions{Level: slog.LevelDebug}))
	return &fixture{n, proxy, newWatcher(n.Client(), Agent{Namespace: n.Name, Pod: "istio-cni-node-x7z", Node: n.Name}, log, minWatchTimeout)}
}

// start runs the watcher until the test ends. The channel is closed when Run returns.
func (f *fixture) start(t *testing.T) <-chan struct{} {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := f.watcher.Run(t.Context()); err != nil {
			t.Error(err)
		}
	}()
	t.Cleanup(func() { <-stopped })
	return stopped
}

func (f *fixture) waitLog(text string) {
	f.Eventually("the log has "+text, func() bool { return strings.Contains(f.Read("log"), text) })
}

// requests returns the watches of the DaemonSet, or else its lists.
func (f *fixture) requests(watches bool) []testkube.Request {
	return slices.DeleteFunc(f.proxy.Requests(), func(r testkube.Request) bool {
		return !strings.HasSuffix(r.Path, "/daemonsets") || testkube.IsWatch(r.Query) != watches
	})
}

func (f *fixture) count(watches bool) int { return len(f.requests(watches)) }

var watchNamespaces = testagent.Rule("", "namespaces", "get", "list", "watch")

func underOurChart(t *testing.T) *testagent.Node {
	return testagent.NewNode(t, testkube.Shared(t), testagent.WatchDaemonSet(), watchNamespaces)
}

func TestAnOpenWatchDeliversTheDeletionAfterRBACIsGone(t *testing.T) {
	f := newFixture(t, underOurChart(t), minWatchTimeout)
	f.start(t)
	f.waitLog("watching DaemonSet")
	f.RevokeExtraRules()
	if reason := f.watcher.Outlook().UninstallReason; reason != "" {
		t.Fatalf("before the deletion: %s", reason)
	}
	f.DeleteDaemonSet(metav1.DeletePropagationBackground)
	f.Eventually("it is an uninstall", func() bool { return f.watcher.Outlook().UninstallReason == reasonDeleted })

	asked, err := time.ParseDuration(f.requests(true)[0].Query.Get("timeoutSeconds") + "s")
	if err != nil || asked < minWatchTimeout {
		t.Errorf("the watch asked for a timeout of %v (%v), and not the long one that an uninstall relies on", asked, err)
	}
}

func TestARenewedWatchDeliversTheDeletion(t *testing.T) {
	f := newFixture(t, underOurChart(t), 2*time.Second)
	f.start(t)
	f.Eventually("the server has ended a watch", func() bool { return strings.Count(f.Read("log"), "watching DaemonSet") >= 2 })
	f.DeleteDaemonSet(metav1.DeletePropagationBackground)
	f.Eventually("the watch delivers it", func() bool { _, exists := f.watcher.informer.Get(f.Name, Name); return !exists })
	if lists := f.count(false); lists != 1 {
		t.Errorf("got %d lists, want only the first", lists)
	}
}

func TestRefusalsAreNotADeletion(t *testing.T) {
	t.Run("of the watch's renewal", func(t *testing.T) {
		f := newFixture(t, underOurChart(t), 2*time.Second)
		f.start(t)
		f.waitLog("watching DaemonSet")
		f.RevokeExtraRules()
		before := f.count(true)
		f.Eventually("renewals are refused", func() bool { return f.count(true) >= before+3 })
		if reason := f.watcher.Outlook().UninstallReason; reason != "" {
			t.Error(reason)
		}
	})
	t.Run("of a new list", func(t *testing.T) {
		f := newFixture(t, underOurChart(t), minWatchTimeout)
		f.watcher.retryWindow = 0
		f.start(t)
		f.waitLog("watching DaemonSet")
		f.RevokeExtraRules()
		forceList := testkube.ForceList(func(http.ResponseWriter, *http.Request) bool { return false })
		f.proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
			return strings.HasSuffix(r.URL.Path, "/daemonsets") && forceList(w, r)
		})
		f.proxy.CutWatches()
		f.Eventually("lists are refused", func() bool { return f.count(false) >= 4 })
		if reason := f.watcher.Outlook().UninstallReason; reason != "" {
			t.Error(reason)
		}
		// A watch that once worked is never given up.
		f.Grant(testagent.WatchDaemonSet())
		f.DeleteDaemonSet(metav1.DeletePropagationBackground)
		f.Eventually("the new list lacks it", func() bool { _, exists := f.watcher.informer.Get(f.Name, Name); return !exists })
	})
}

func TestUnderIstiosChartItStopsAsking(t *testing.T) {
	f := newFixture(t, testagent.NewNode(t, testkube.Shared(t)), minWatchTimeout)
	f.watcher.retryWindow = time.Second
	<-f.start(t)
	if log := f.Read("log"); strings.Count(log, "may not watch DaemonSet") != 1 {
		t.Errorf("want one warning, got:\n%s", log)
	}
	f.DeleteDaemonSet(metav1.DeletePropagationBackground)
	if reason := f.watcher.Outlook().UninstallReason; reason != "" {
		t.Errorf("it could not have known, but says: %s", reason)
	}
}

func TestARoleThatLagsIsWaitedFor(t *testing.T) {
	f := newFixture(t, testagent.NewNode(t, testkube.Shared(t)), minWatchTimeout)
	f.start(t)
	f.waitLog("may not watch DaemonSet")
	f.Grant(testagent.WatchDaemonSet())
	f.waitLog(`level=INFO msg="watching DaemonSet`)
}

func TestADeletedNamespaceIsAnUninstallWhileTheDaemonSetRemains(t *testing.T) {
	for name, tc := range map[string]struct {
		rules  []rbacv1.PolicyRule
		before func(*fixture)
	}{
		"with its pods deleted first": {[]rbacv1.PolicyRule{testagent.WatchDaemonSet(), watchNamespaces}, func(*fixture) {}},
		"with its RBAC and service account deleted first": {[]rbacv1.PolicyRule{testagent.WatchDaemonSet(), watchNamespaces}, func(f *fixture) {
			f.waitLog("watching DaemonSet")
			f.RevokeExtraRules()
			f.Write("account/token", "dead")
		}},
		"under Istio's chart": {[]rbacv1.PolicyRule{watchNamespaces}, func(*fixture) {}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, testagent.NewNode(t, testkube.Shared(t), tc.rules...), minWatchTimeout)
			f.start(t)
			f.waitLog("watching Namespace")
			tc.before(f)
			if reason := f.watcher.Outlook().UninstallReason; reason != "" {
				t.Fatalf("before the deletion: %s", reason)
			}
			// With no namespace controller, everything in it stays.
			f.Must(f.Server.Client.CoreV1().Namespaces().Delete(t.Context(), f.Name, metav1.DeleteOptions{}))
			f.Eventually("it is an uninstall", func() bool { return f.watcher.Outlook().UninstallReason == reasonNamespaceDeleted })
		})
	}
}

func TestPlacement(t *testing.T) {
	terms := func(list string) string {
		return `{"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[` + list + `]}}}}`
	}
	const inZoneB = `{"matchExpressions":[{"key":"zone","operator":"In","values":["b"]}]}`
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "here", Labels: map[string]string{"zone": "a", "cores": "8"}}}
	for spec, want := range map[string]bool{
		`{}`:                            true,
		`{"nodeSelector":{"zone":"a"}}`: true,
		`{"nodeSelector":{"zone":"b"}}`: false,
		terms(inZoneB):                  false,
		terms(`{}`):                     false,
		terms(inZoneB + `,{"matchExpressions":[{"key":"cores","operator":"Gt","values":["4"]}]}`):                  true,
		terms(`{"matchExpressions":[{"key":"gpu","operator":"DoesNotExist"},{"key":"zone","operator":"Exists"}]}`): true,
		terms(`{"matchExpressions":[{"key":"zone","operator":"Future"}]}`):                                         true,
		terms(`{"matchFields":[{"key":"metadata.name","operator":"NotIn","values":["here"]}]}`):                    false,
		terms(`{"matchFields":[{"key":"metadata.name","operator":"In","values":["here"]}]}`):                       true,
	} {
		var daemonSet appsv1.DaemonSet
		err := json.Unmarshal([]byte(spec), &daemonSet.Spec.Template.Spec)
		if err != nil || trim(&daemonSet).selects(node) != want {
			t.Errorf("%s: want %v (%v)", spec, want, err)
		}
	}
}
