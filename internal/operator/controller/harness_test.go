package controller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/cluster"
	"github.com/mesh-capture/istio-cni/internal/operator/release"
	"github.com/mesh-capture/istio-cni/internal/operator/render"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

const agentSet = "daemonset/istio-cni-node"

var smallRelease = release.Choice{Source: "../cluster/testdata/release"}

// world is an API server on which controllers run with just the chart's permissions.
type world struct {
	*testing.T
	*testkube.Server
	*testkube.Workloads
	admin *cluster.Client
	// onRequest, if set before start, is called with each request that the controller makes.
	onRequest func(*http.Request)
	// onResponse is likewise called with each answer.
	onResponse func(*http.Response)
}

// newWorld uses the package's API server, on which every workload is reported ready unless it is held.
func newWorld(t *testing.T, chartValues map[string]any) *world {
	w := newWorldOn(t, testkube.Shared(t), chartValues)
	w.Workloads = w.RunWorkloads(t)
	return w
}

// newWorldOn applies the controller's chart to an API server, and leaves workloads' statuses to the test.
func newWorldOn(t *testing.T, server *testkube.Server, chartValues map[string]any) *world {
	admin, err := cluster.New(server.Config)
	if err != nil {
		t.Fatal(err)
	}
	w := &world{T: t, Server: server, admin: admin}
	w.Namespace(t, "istio-operator")
	w.Namespace(t, "istio-system")
	chart, err := render.Chart(t.Context(), "istio-operator", "istio-operator", chartValues, render.Cluster{})
	if err != nil {
		t.Fatal(err)
	}
	w.Apply(t, chart.Objects...)
	t.Cleanup(func() {
		ctx, core, now := context.Background(), w.Client.CoreV1(), *metav1.NewDeleteOptions(0) // the test's context has ended
		if err := errors.Join(core.Pods("istio-system").DeleteCollection(ctx, now, metav1.ListOptions{}),
			core.Events("istio-system").DeleteCollection(ctx, now, metav1.ListOptions{})); err != nil {
			t.Error(err)
		}
		w.uninstall(cluster.Target{Purge: true})
	})
	return w
}

func (w *world) uninstall(target cluster.Target) {
	removal, err := w.admin.PlanRemoval(context.Background(), target, cluster.Options{Timeout: time.Minute})
	if err == nil {
		_, err = w.admin.Remove(context.Background(), removal)
	}
	if err != nil {
		w.Error(err)
	}
}

func (w *world) installCRD() {
	w.Apply(w, api.CRD())
	testkube.Eventually(w, "the CRD is established", func() bool {
		// A filter in the path would fail on a new CRD, whose conditions are null.
		return strings.Contains(w.get("crd/istiooperators.install.istio.io", ".status.conditions"), `"status":"True","type":"Established"`)
	})
}

func (w *world) installMultusCRD() {
	w.pipe(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: network-attachment-definitions.k8s.cni.cncf.io},
  spec: {group: k8s.cni.cncf.io, scope: Namespaced, names: {kind: NetworkAttachmentDefinition, plural: network-attachment-definitions},
    versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`, "apply", "-f", "-")
}

// start runs a controller until stop is called or the test ends.
func (w *world) start(settings Settings) (stop func()) {
	settings.Namespaces, settings.RenewDeadline = []string{"istio-system"}, 10*time.Second
	if settings.MetricsAddress == "" {
		settings.MetricsAddress = "0"
	}
	if settings.Timeout == 0 {
		settings.Timeout = time.Hour
	}
	config := w.ConfigFor(w.Token(w, "istio-operator", "istio-operator"))
	onRequest, onResponse := w.onRequest, w.onResponse
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return observer{next, onRequest, onResponse} })
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- Run(ctx, config, settings, slog.New(slog.NewTextHandler(w.Output(), nil))) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			w.Errorf("the controller ended with: %v", err)
		}
	})
	w.Cleanup(stop)
	return stop
}

type observer struct {
	next       http.RoundTripper
	onRequest  func(*http.Request)
	onResponse func(*http.Response)
}

func (o observer) RoundTrip(request *http.Request) (*http.Response, error) {
	if o.onRequest != nil {
		o.onRequest(request)
	}
	response, err := o.next.RoundTrip(request)
	if err == nil && o.onResponse != nil {
		o.onResponse(response)
	}
	return response, err
}

func (w *world) kubectlArgs(args ...string) []string {
	return append([]string{"--kubeconfig", w.Kubeconfig, "--cache-dir", filepath.Join(filepath.Dir(w.Kubeconfig), "cache")}, args...)
}

func (w *world) pipe(stdin string, args ...string) string {
	w.Helper()
	cmd := exec.Command(testenv.Program(w, "kubectl"), w.kubectlArgs(args...)...)
	var errs strings.Builder
	cmd.Env, cmd.Stdin, cmd.Stderr = testenv.BriefEnv(), strings.NewReader(stdin), &errs
	out, err := cmd.Output()
	if err != nil {
		w.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, &errs)
	}
	return strings.TrimSpace(string(out))
}

func (w *world) kubectl(args ...string) string {
	w.Helper()
	return w.pipe("", append([]string{"-n", "istio-system"}, args...)...)
}

func (w *world) apply(name, spec string) {
	w.Helper()
	w.pipe(fmt.Sprintf("apiVersion: %s\nkind: IstioOperator\nmetadata: {name: %s, namespace: istio-system}\nspec: %s", api.APIVersion, name, spec), "apply", "-f", "-")
}

// get returns a field of an object, or "" if the object is absent.
func (w *world) get(object, path string) string {
	w.Helper()
	return w.Field(w, "istio-system", object, path)
}

func (w *world) exists(object string) bool {
	w.Helper()
	return w.get(object, ".metadata.name") != ""
}

// awaitStatus waits until the status of the present spec has this state and phrase.
func (w *world) awaitStatus(name string, state api.State, phrase string) (status api.Status) {
	w.Helper()
	defer func() {
		if w.Failed() {
			w.Logf("the last status of %s: %+v", name, status)
		}
	}()
	testkube.Eventually(w, fmt.Sprintf("%s is %s with %q", name, state, phrase), func() bool {
		resources, _ := w.admin.Resources(w.Context()) // tried again
		for _, r := range resources {
			if r.GetName() == name {
				status = statusOf(r)
				return status.ObservedGeneration == r.GetGeneration() && status.Status == state && strings.Contains(status.Message, phrase)
			}
		}
		return false
	})
	return status
}

func (w *world) awaitEvent(reason string) {
	w.Helper()
	testkube.Eventually(w, "there is an Event "+reason, func() bool {
		events, err := w.Client.CoreV1().Events("istio-system").List(w.Context(), metav1.ListOptions{FieldSelector: "involvedObject.kind=IstioOperator,reason=" + reason})
		return err == nil && len(events.Items) > 0
	})
}

// barrier returns once the controller has worked through everything that was queued before it. spec must enable nothing.
func (w *world) barrier(spec string) {
	w.Helper()
	w.apply("barrier", spec)
	testkube.Eventually(w, "the barrier has a status", func() bool { return statusOf(w.resource("barrier")).Status != "" })
	w.kubectl("delete", "iop/barrier", "--timeout=2m")
}
