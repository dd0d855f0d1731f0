package kube_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// journal is a list of lines that several goroutines use.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) add(line string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, line)
}

func (j *journal) all() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}

// identify is the tests' trimmed form of a pod.
func identify(pod *corev1.Pod) string { return pod.Name + "@" + string(pod.UID) }

// follower runs an informer on the pods of a test's namespace.
type follower struct {
	*kube.Informer[string]
	n       *testagent.Node
	errors  journal
	watches atomic.Int32
}

func follow(t *testing.T, n *testagent.Node, minWatchTimeout time.Duration) *follower {
	f := &follower{n: n}
	f.Informer = kube.NewInformer(n.Client(), kube.InformerOptions{
		Query:           kube.Query{Resource: kube.Pods, Namespace: n.Name},
		MinWatchTimeout: minWatchTimeout,
		OnWatching:      func() { f.watches.Add(1) },
		OnError:         func(err error) { f.errors.add(err.Error()) },
	}, identify)
	stopped := make(chan error)
	go func() { stopped <- f.Run(t.Context()) }()
	t.Cleanup(func() { n.Must(<-stopped) })
	return f
}

func (f *follower) subscribe(ctx context.Context) *journal {
	j := &journal{}
	synced, err := f.Subscribe(ctx, kube.Subscriber[string]{
		Changed: func(pod string) { j.add("changed " + pod) },
		Deleted: func(pod string) { j.add("deleted " + pod) },
	})
	f.n.Must(err)
	<-synced
	return j
}

func (f *follower) waitFor(pod *corev1.Pod) {
	f.n.Eventually(pod.Name+" is cached", func() bool { got, _ := f.Get(pod.Namespace, pod.Name); return got == identify(pod) })
}

func (f *follower) waitForWatch() {
	f.n.Eventually("a watch is open", func() bool { return f.watches.Load() > 0 })
}

func isWatch(r *http.Request) bool { return testkube.IsWatch(r.URL.Query()) }

// listVersions returns the resource version that each list asked for.
func listVersions(proxy *testkube.Proxy) []string {
	var versions []string
	for _, r := range proxy.Requests() {
		if !testkube.IsWatch(r.Query) {
			versions = append(versions, r.Query.Get("resourceVersion"))
		}
	}
	return versions
}

func refuseAll(w http.ResponseWriter, _ *http.Request) bool {
	w.WriteHeader(http.StatusServiceUnavailable)
	return true
}

func TestEachSubscriberHearsOfEveryChangeWhateverTheOthersDo(t *testing.T) {
	n, _ := newNode(t)
	first := n.Create(n.MeshPod("first"))
	f := follow(t, n, 0)
	_, err := f.Subscribe(t.Context(), kube.Subscriber[string]{Changed: func(string) { <-t.Context().Done() }})
	n.Must(err)
	early := f.subscribe(t.Context())
	second := n.Create(n.MeshPod("second"))
	n.Delete(first)
	n.Eventually("the deletion arrives", func() bool { return slices.Contains(early.all(), "deleted "+identify(first)) })
	// The server may mark a pod as terminating before it removes it, which is one more change.
	if got, want := early.all()[:2], []string{"changed " + identify(first), "changed " + identify(second)}; !slices.Equal(got, want) {
		t.Errorf("an early subscriber got %q, want %q", got, want)
	}
	if got, want := f.subscribe(t.Context()).all(), []string{"changed " + identify(second)}; !slices.Equal(got, want) {
		t.Errorf("a late subscriber got %q, want %q", got, want)
	}
}

func TestWhatHappenedWhileNoWatchWasOpenIsTold(t *testing.T) {
	n, proxy := newNode(t)
	gone, replaced := n.Create(n.MeshPod("gone")), n.Create(n.MeshPod("web-0"))
	n.Create(n.MeshPod("same"))
	f := follow(t, n, 0)
	heard := f.subscribe(t.Context())
	f.waitForWatch()
	proxy.SetFault(testkube.ForceList(refuseAll))
	proxy.CutWatches()
	n.Eventually("new lists fail", func() bool { return len(listVersions(proxy)) >= 3 })
	n.Delete(gone)
	n.Delete(replaced)
	namesake := n.Create(n.MeshPod("web-0"))
	if _, cached := f.Get(n.Name, "gone"); !cached || len(heard.all()) != 3 {
		t.Fatalf("a failed list changed the cache: %q", heard.all())
	}

	proxy.SetFault(nil)
	n.Eventually("the namesake arrives", func() bool { return slices.Contains(heard.all(), "changed "+identify(namesake)) })
	last := n.Create(n.MeshPod("last"))
	n.Eventually("a later pod arrives", func() bool { return slices.Contains(heard.all(), "changed "+identify(last)) })
	want := []string{"deleted " + identify(gone), "deleted " + identify(replaced), "changed " + identify(namesake), "changed " + identify(last)}
	if got := heard.all()[3:]; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// The server reads etcd for a list only if the list's resource version is empty.
func TestAnExpiredWatchIsFollowedByAListFromTheServersCache(t *testing.T) {
	n, proxy := newNode(t)
	n.Create(n.MeshPod("before"))
	var expired atomic.Bool
	proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		if !isWatch(r) || expired.Swap(true) {
			return false
		}
		testkube.ExpireWatch(w)
		return true
	})
	f := follow(t, n, 0)
	f.waitForWatch()
	f.waitFor(n.Create(n.MeshPod("after")))
	reached := proxy.Requests()[1].Query.Get("resourceVersion")
	if got, want := listVersions(proxy), []string{"0", reached}; reached == "" || !slices.Equal(got, want) {
		t.Errorf("got lists at versions %q, want %q", got, want)
	}
	if errs := f.errors.all(); len(errs) > 0 {
		t.Errorf("an expiry is routine, but was reported: %q", errs)
	}
}

func TestAfterEtcdIsRestoredTheListStartsAfresh(t *testing.T) {
	n, proxy := newNode(t)
	f := follow(t, n, 0)
	f.waitForWatch()
	// To the server, the version that the informer has reached now looks like one from the future.
	proxy.SetFault(testkube.ForceList(func(_ http.ResponseWriter, r *http.Request) bool {
		if query := r.URL.Query(); !isWatch(r) && query.Get("resourceVersion") != "" {
			query.Set("resourceVersion", "99999999")
			r.URL.RawQuery = query.Encode()
		}
		return false
	}))
	proxy.CutWatches()
	n.Eventually("it watches again after a new list", func() bool { return f.watches.Load() > 2 })
	f.waitFor(n.Create(n.MeshPod("after")))
	if got := listVersions(proxy); len(got) != 3 || got[1] == "" || got[2] != "" {
		t.Errorf("got lists at versions %q, want the first, one at the version reached, and one at none", got)
	}
}

// A list would come only after the reflector's own wait, which grows to a minute.
func TestABrokenWatchIsResumedWithoutAList(t *testing.T) {
	n, proxy := newNode(t)
	f := follow(t, n, 0)
	for i := range int32(3) {
		n.Eventually("a watch is open", func() bool { return f.watches.Load() > i })
		proxy.CutWatches()
		f.waitFor(n.Create(n.MeshPod(fmt.Sprint("web-", i))))
	}
	if lists := listVersions(proxy); len(lists) != 1 {
		t.Errorf("got lists at versions %q, want only the first", lists)
	}
	if errs := f.errors.all(); len(errs) == 0 || !strings.HasPrefix(errs[0], "the watch broke: ") {
		t.Errorf("got the errors %q", errs)
	}
}

func TestListsAndWatchesHonourRetryAfter(t *testing.T) {
	for name, watch := range map[string]bool{"list": false, "watch": true} {
		t.Run(name, func(t *testing.T) {
			n, proxy := newNode(t)
			refusals := throttle(proxy, func(r *http.Request) bool { return isWatch(r) == watch })
			f := follow(t, n, 0)
			f.waitForWatch()
			f.waitFor(n.Create(n.MeshPod("web")))
			if got := refusals(); got != 1 {
				t.Errorf("it was refused %d times, so it came back sooner than it was told", got)
			}
		})
	}
}

func TestAWatchAsksTheServerToEndIt(t *testing.T) {
	n, proxy := newNode(t)
	follow(t, n, 0).waitForWatch()
	query := proxy.Requests()[1].Query
	seconds, err := strconv.Atoi(query.Get("timeoutSeconds"))
	if err != nil || seconds < 5*60 || seconds > 10*60 || query.Get("allowWatchBookmarks") != "true" {
		t.Errorf("got the query %v", query)
	}
}

func TestASilentWatchIsReplacedWithoutAList(t *testing.T) {
	n, proxy := newNode(t)
	var silenced atomic.Bool
	proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		if !isWatch(r) || silenced.Swap(true) {
			return false
		}
		w.Header().Set("Content-Type", "application/json")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		return true
	})
	f := follow(t, n, 2*time.Second)
	f.waitForWatch()
	f.waitFor(n.Create(n.MeshPod("web")))
	if lists := listVersions(proxy); len(lists) != 1 {
		t.Errorf("got lists at versions %q, want only the first", lists)
	}
}

func TestAListThatIsCutShortIsNotBelieved(t *testing.T) {
	n, proxy := newNode(t)
	pod := n.Create(n.MeshPod("real"))
	var cut atomic.Bool
	proxy.SetFault(func(w http.ResponseWriter, _ *http.Request) bool {
		if cut.Swap(true) {
			return false
		}
		fmt.Fprint(w, `{"metadata":{"resourceVersion":"1"},"items":[{"metadata":{"name":"partial"}}`)
		return true
	})
	f := follow(t, n, 0)
	heard := f.subscribe(t.Context())
	n.Eventually("the real pod arrives", func() bool { return len(heard.all()) > 0 })
	if got, want := heard.all(), []string{"changed " + identify(pod)}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if errs := f.errors.all(); len(errs) != 1 || !strings.Contains(errs[0], "read the list of pods") {
		t.Errorf("got the errors %q", errs)
	}
}
