package plugin

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// throttleOnce puts a proxy between the plugin and the API server, which answers the first request
// itself with the given status and Retry-After. It returns a function that lists when requests arrived.
// The proxy is needed because kube-apiserver never sends a date, and sends a 503 only as it exits.
func (r *runtime) throttleOnce(status int, retryAfter func(now time.Time) string) (arrivals func() []time.Time) {
	r.t.Helper()
	target, err := url.Parse(r.server.URL)
	if err != nil {
		r.t.Fatal(err)
	}
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport, err = rest.TransportFor(r.server.Config)
	if err != nil {
		r.t.Fatal(err)
	}
	var mu sync.Mutex
	var times []time.Time
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		now := time.Now()
		times = append(times, now)
		if len(times) > 1 {
			forward.ServeHTTP(w, request)
			return
		}
		w.Header().Set("Date", now.UTC().Format(http.TimeFormat))
		w.Header().Set("Retry-After", retryAfter(now))
		w.WriteHeader(status)
	}))
	r.t.Cleanup(proxy.Close)
	kubeconfig := fmt.Sprintf("{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", proxy.URL)
	if err := os.WriteFile(r.kubeconfig(), []byte(kubeconfig), 0o600); err != nil {
		r.t.Fatal(err)
	}
	return func() []time.Time {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(times)
	}
}

func TestThePluginNeverAsksSoonerThanItIsTold(t *testing.T) {
	const pause = 2 * time.Second // longer than the plugin ever waits of its own accord
	for _, tc := range []struct {
		name       string
		status     int
		retryAfter func(now time.Time) string
	}{
		{"in seconds, with a 429", http.StatusTooManyRequests, func(time.Time) string { return "2" }},
		{"by a date, with a 503", http.StatusServiceUnavailable, func(now time.Time) string { return now.Add(pause).UTC().Format(http.TimeFormat) }},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := newRuntime(t, nil)
			r.config["pod_lookup_timeout"] = "2m"
			arrivals := r.throttleOnce(tc.status, tc.retryAfter)
			r.wantOK("ADD")
			r.WantCaptured(true)
			if times := arrivals(); len(times) < 2 || times[1].Sub(times[0]) < pause {
				t.Errorf("told to pause for %v, the plugin asked at %v", pause, times)
			}
		})
	}
}

func TestAPauseThatWouldPassTheDeadlineFailsTheADD(t *testing.T) {
	r := newRuntime(t, nil)
	r.config["pod_lookup_timeout"] = "1m"
	arrivals := r.throttleOnce(http.StatusTooManyRequests, func(time.Time) string { return "90" })
	r.wantRefused("ADD", types.ErrTryAgainLater, "within 1m0s", "429 Too Many Requests and asked for a pause of 1m30s, which would pass that deadline")
	r.WantCaptured(false)
	if times := arrivals(); len(times) != 1 {
		t.Errorf("the plugin asked %d times, want once", len(times))
	}
}

// routeToPriorityLevel adds a FlowSchema for service accounts of the namespace shop. Of the schemas
// that match a request, the one with the lowest precedence wins.
func (r *runtime) routeToPriorityLevel(level string, precedence int32, accounts ...string) {
	r.t.Helper()
	all := []string{"*"}
	rule := flowcontrolv1.PolicyRulesWithSubjects{ResourceRules: []flowcontrolv1.ResourcePolicyRule{{Verbs: all, APIGroups: all, Resources: all, Namespaces: all}}}
	for _, name := range accounts {
		rule.Subjects = append(rule.Subjects, flowcontrolv1.Subject{
			Kind: flowcontrolv1.SubjectKindServiceAccount, ServiceAccount: &flowcontrolv1.ServiceAccountSubject{Namespace: "shop", Name: name},
		})
	}
	_, err := r.server.Client.FlowcontrolV1().FlowSchemas().Create(r.t.Context(), &flowcontrolv1.FlowSchema{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "plugin-"},
		Spec: flowcontrolv1.FlowSchemaSpec{
			PriorityLevelConfiguration: flowcontrolv1.PriorityLevelConfigurationReference{Name: level},
			MatchingPrecedence:         precedence,
			Rules:                      []flowcontrolv1.PolicyRulesWithSubjects{rule},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		r.t.Fatal(err)
	}
}

// overload makes the API server throttle a service account until the test ends. It puts the account in
// a priority level that serves one request at a time and queues none, beside a client with a slow upload.
func (r *runtime) overload(account string) {
	t := r.t
	t.Helper()
	level, err := r.server.Client.FlowcontrolV1().PriorityLevelConfigurations().Create(t.Context(), &flowcontrolv1.PriorityLevelConfiguration{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "narrow-"},
		Spec: flowcontrolv1.PriorityLevelConfigurationSpec{
			Type: flowcontrolv1.PriorityLevelEnablementLimited,
			Limited: &flowcontrolv1.LimitedPriorityLevelConfiguration{
				NominalConcurrencyShares: new(int32(0)), BorrowingLimitPercent: new(int32(0)),
				LimitResponse: flowcontrolv1.LimitResponse{Type: flowcontrolv1.LimitResponseTypeReject},
			},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		t.Fatal(err)
	}
	uploader := account + "-uploader"
	r.routeToPriorityLevel(level.Name, 500, account, uploader)
	r.server.Grant(t, "shop", uploader, rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"create"}})
	client, err := rest.HTTPClientFor(r.server.ConfigFor(r.server.Token(t, "shop", uploader)))
	if err != nil {
		t.Fatal(err)
	}
	// post returns the UID of the priority level that the request fell into.
	post := func(body io.Reader) string {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.server.URL+"/api/v1/namespaces/shop/configmaps", body) // the URL is valid
		response, err := client.Do(request)
		if err != nil {
			return ""
		}
		defer response.Body.Close()
		return response.Header.Get(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID)
	}
	testkube.Eventually(t, "the FlowSchema is in force", func() bool { return post(nil) == string(level.UID) })

	var uploading sync.WaitGroup
	t.Cleanup(uploading.Wait)
	uploading.Go(func() {
		// The upload starts again if the server turns it away or times it out.
		for ; t.Context().Err() == nil; time.Sleep(50 * time.Millisecond) {
			unfinished, writer := io.Pipe()
			stop := context.AfterFunc(t.Context(), func() { writer.Close() })
			post(unfinished)
			stop()
		}
	})
}

func TestAFlowSchemaCuresThrottlingByTheAPIServer(t *testing.T) {
	r := newRuntime(t, nil)
	account := "throttled-" + r.pod.Name // unique, since FlowSchemas stay on the shared server
	r.useToken(r.server.Token(t, "shop", account))
	r.server.Grant(t, "shop", account, rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"get"}})
	r.overload(account)
	r.config["pod_lookup_timeout"] = "1s" // the server never asks for a shorter pause
	var refusal *types.Error
	testkube.Eventually(t, "the API server throttles the plugin", func() bool {
		_, refusal = r.call("ADD", "CNI_NETNS=/gone") // looks the pod up, and can change nothing
		return refusal != nil && strings.Contains(refusal.Msg, "429 Too Many Requests and asked for a pause of")
	})
	if refusal.Code != types.ErrTryAgainLater || !strings.Contains(refusal.Msg, "higher priority with a FlowSchema") {
		t.Errorf("the refusal is %#v", refusal)
	}

	r.routeToPriorityLevel("node-high", 400, account)
	r.config["pod_lookup_timeout"] = "45s" // ends before the server times the upload out
	r.wantOK("ADD")
	r.WantCaptured(true)
}
