package kube_test

import (
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

func newNode(t *testing.T) (*testagent.Node, *testkube.Proxy) {
	t.Parallel()
	n := testagent.NewNode(t, testkube.Shared(t), testagent.Rule("", "pods", "delete", "patch"))
	return n, n.UseProxy()
}

func targetOf(pod *corev1.Pod) kube.Target {
	return kube.Target{Resource: kube.Pods, Namespace: pod.Namespace, Name: pod.Name}
}

func TestEachRequestUsesTheCurrentCredential(t *testing.T) {
	n, proxy := newNode(t)
	pod, client, token := n.Create(n.MeshPod("web")), n.Client(), n.Read("account/token")
	for _, step := range []struct{ file, content, wantErr string }{
		{"token", "expired", "the API server answered 401"},
		{"token", token, ""},
		{"ca.crt", string(n.Server.CA), "certificate signed by unknown authority"},
		{"ca.crt", "not PEM", "check --kube-ca-file"},
		{"ca.crt", string(proxy.CA), ""},
	} {
		n.Write("account/"+step.file, step.content)
		err := client.Get(t.Context(), targetOf(pod), &corev1.Pod{})
		if (err == nil) != (step.wantErr == "") || err != nil && !strings.Contains(err.Error(), step.wantErr) {
			t.Errorf("with a new %s: got %v, want %q", step.file, err, step.wantErr)
		}
	}
}

func TestErrorsNameTheStatusAndNotTheURL(t *testing.T) {
	n, proxy := newNode(t)
	get := func() error { return n.Client().Get(t.Context(), targetOf(n.MeshPod("none")), &corev1.Pod{}) }
	if err := get(); !apierrors.IsNotFound(err) || err.Error() != `the API server answered 404: pods "none" not found` {
		t.Errorf("a refusal: %v", err)
	}
	proxy.SetFault(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "<html>a whole page</html>", http.StatusBadGateway)
		return true
	})
	if err := get(); kube.StatusCode(err) != http.StatusBadGateway || err.Error() != "the API server answered 502: Bad Gateway" {
		t.Errorf("a proxy's page: %v", err)
	}
	proxy.SetFault(func(http.ResponseWriter, *http.Request) bool { panic(http.ErrAbortHandler) })
	if err := get(); err == nil || kube.StatusCode(err) != 0 || !strings.HasPrefix(err.Error(), "the API server at "+proxy.URL+" does not answer: ") {
		t.Errorf("no answer: %v", err)
	}
}

func TestTheTokenDoesNotFollowARedirect(t *testing.T) {
	n, proxy := newNode(t)
	elsewhere := n.Server.Proxy(t)
	proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		http.Redirect(w, r, elsewhere.URL+r.URL.Path, http.StatusTemporaryRedirect)
		return true
	})
	err := n.Client().Get(t.Context(), targetOf(n.Create(n.MeshPod("web"))), &corev1.Pod{})
	if kube.StatusCode(err) != http.StatusTemporaryRedirect || len(elsewhere.Requests()) > 0 {
		t.Errorf("got %v, and the other server got %v", err, elsewhere.Requests())
	}
}

func TestANameCannotReachAnotherPath(t *testing.T) {
	n, proxy := newNode(t)
	err := n.Client().Get(t.Context(), targetOf(n.MeshPod("../secrets/a")), &corev1.Pod{})
	if err == nil || len(proxy.Requests()) > 0 {
		t.Errorf("got %v after the requests %v", err, proxy.Requests())
	}
}

func TestWritesSpareANamesake(t *testing.T) {
	n, _ := newNode(t)
	client, first := n.Client(), n.Create(n.MeshPod("web-0"))
	n.Delete(first)
	second := n.Create(n.MeshPod("web-0"))
	label := func(pod *corev1.Pod) error {
		return client.PatchMetadata(t.Context(), targetOf(pod), metav1.ObjectMeta{UID: pod.UID, Labels: map[string]string{"of": string(pod.UID)}})
	}
	remove := func(pod *corev1.Pod) error {
		return client.Delete(t.Context(), targetOf(pod), metav1.Preconditions{UID: &pod.UID})
	}
	n.Must(label(second))
	if labelErr, removeErr := label(first), remove(first); labelErr == nil || removeErr == nil {
		t.Errorf("with the old UID: the patch gave %v, and the deletion %v", labelErr, removeErr)
	}
	var now corev1.Pod
	n.Must(client.Get(t.Context(), targetOf(second), &now))
	if now.Labels["of"] != string(second.UID) || len(now.Annotations) == 0 {
		t.Errorf("got %+v", now.ObjectMeta)
	}
	n.Must(remove(second))
}

// throttle refuses the requests that match, as an overloaded server does, for as long as it told the
// first of them to wait. So a client that does as it is told is refused exactly once.
func throttle(proxy *testkube.Proxy, matches func(*http.Request) bool) (refusals func() int) {
	var mu sync.Mutex
	var until time.Time
	refused := 0
	proxy.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		mu.Lock()
		defer mu.Unlock()
		if !matches(r) || refused > 0 && time.Now().After(until) {
			return false
		}
		if refused == 0 {
			until = time.Now().Add(2 * time.Second)
		}
		refused++
		w.Header().Set("Retry-After", "2")
		http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
		return true
	})
	return func() int {
		mu.Lock()
		defer mu.Unlock()
		return refused
	}
}

func TestAThrottledWriteReturnsAtOnceAndSaysHowLongToWait(t *testing.T) {
	n, proxy := newNode(t)
	pod := n.Create(n.MeshPod("web"))
	refusals := throttle(proxy, func(*http.Request) bool { return true })
	deletePod := func() error { return n.Client().Delete(t.Context(), targetOf(pod), metav1.Preconditions{}) }
	var asked []time.Duration
	err := kube.Retry(t.Context(), deletePod, func(err error) bool {
		asked = append(asked, kube.RetryAfter(err))
		return true
	})
	if err != nil || refusals() != 1 || len(asked) != 1 || asked[0] != 2*time.Second {
		t.Errorf("got %v after %d refusals that asked for %v, want success after one that asked for 2s", err, refusals(), asked)
	}
}
