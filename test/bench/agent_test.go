//go:build bench

package bench_test

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

const (
	agentLocalPods  = 250
	agentRemotePods = 10000
	// agentIdle spans two rounds of repair's checks and a dozen of the installer's polls.
	agentIdle = 65 * time.Second
)

// BenchmarkAgent reports what the agent costs a node with 250 mesh pods, each in a real namespace that
// the agent repairs and then keeps checking. It runs once, whatever b.N is.
func BenchmarkAgent(b *testing.B) {
	testenv.Root(b)
	server := testkube.Start(b)
	n := testagent.NewNode(b, server, testagent.Rule("apps", "daemonsets", "get", "list", "watch"))
	plugin, err := os.ReadFile(testenv.Build(b, "istio-cni"))
	n.Must(err)
	n.Write("image/istio-cni", string(plugin))
	proc := testagent.NewProc(b, n.Path("proc"))
	for i := range agentLocalPods {
		pod := n.Create(injectedPod(n, fmt.Sprint("local-", i)))
		proc.Add(testagent.PodCgroup(pod.UID), testagent.NewNetns(b, "198.51.100.7/24"))
	}
	requests, settings := countRequests(b, n)
	start := func() *testagent.Agent {
		a := n.Start(append(settings, "REPAIR_REPAIR_PODS=true")...).WaitReady()
		a.WaitMetric(`istio_cni_mesh_pods{state="captured"}`, agentLocalPods)
		return a
	}
	a := start()
	n.Eventually("its Events are sent", func() bool { return requests.Load() > agentLocalPods })
	time.Sleep(time.Second)

	writes := countWrites(b, n.Path("bin"), n.Path("net.d"), n.Path("run"))
	asked, cpu := requests.Load(), a.Metric("process_cpu_seconds_total")
	time.Sleep(agentIdle)
	b.ReportMetric(float64(requests.Load()-asked), "idle-requests")
	b.ReportMetric(float64(writes()), "idle-writes")
	b.ReportMetric((a.Metric("process_cpu_seconds_total")-cpu)*1000/agentIdle.Seconds(), "idle-millicores")
	b.ReportMetric(a.Metric("process_open_fds"), "descriptors")
	b.ReportMetric(a.Metric("go_goroutines"), "goroutines")
	b.ReportMetric(residentMB(b, a, "VmRSS"), "MB")

	var creating errgroup.Group
	creating.SetLimit(8)
	for i := range agentRemotePods {
		creating.Go(func() error {
			pod := n.MeshPod(fmt.Sprint("remote-", i))
			pod.Spec.NodeName = fmt.Sprint("other-", i%100)
			_, err := server.Client.CoreV1().Pods(n.Name).Create(b.Context(), pod, metav1.CreateOptions{})
			return err
		})
	}
	n.Must(creating.Wait())
	b.ReportMetric(residentMB(b, a, "VmRSS"), "MB-with-10k-elsewhere")
	b.ReportMetric(residentMB(b, a, "VmHWM"), "MB-peak")
	a.Stop()
	b.ReportMetric(residentMB(b, start(), "VmRSS"), "MB-restarted")
	b.ReportMetric(0, "ns/op")
}

// injectedPod has the bulk that istiod and kubectl give a real one.
func injectedPod(n *testagent.Node, name string) *corev1.Pod {
	pod := n.MeshPod(name)
	pod.Annotations[sidecar.Status] = `{"initContainers":["istio-validation"],"containers":["istio-proxy"],"volumes":["workload-socket","credential-socket",` +
		`"workload-certs","istio-envoy","istio-data","istio-podinfo","istio-token","istiod-ca-cert"],"imagePullSecrets":null,"revision":"default"}`
	pod.Annotations[sidecar.InterceptionMode], pod.Annotations[sidecar.ExcludeInboundPorts] = "REDIRECT", "15020"
	pod.Annotations[sidecar.IncludeInboundPorts], pod.Annotations[sidecar.IncludeOutboundIPRanges] = "*", "*"
	pod.Annotations[corev1.LastAppliedConfigAnnotation] = strings.Repeat("x", 2000)
	for i := range 40 {
		pod.Spec.Containers[1].Env = append(pod.Spec.Containers[1].Env, corev1.EnvVar{Name: fmt.Sprint("ISTIO_META_", i), Value: strings.Repeat("v", 80)})
	}
	return pod
}

// countRequests puts a proxy in front of the API server, and returns the settings that send the agent through it.
func countRequests(b *testing.B, n *testagent.Node) (*atomic.Int64, []string) {
	target, err := url.Parse(n.Server.URL)
	n.Must(err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ErrorLog = log.New(io.Discard, "", 0) // a stopped agent cuts its watches short
	proxy.Transport, err = rest.TransportFor(rest.AnonymousClientConfig(n.Server.Config))
	n.Must(err)
	var count atomic.Int64
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		count.Add(1)
		proxy.ServeHTTP(w, r)
	}))
	front.EnableHTTP2 = true
	front.StartTLS()
	b.Cleanup(front.Close)
	n.Write("account/ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})))
	return &count, []string{"KUBERNETES_SERVICE_PORT=" + front.URL[strings.LastIndex(front.URL, ":")+1:]}
}

// countWrites counts changes in directories from now until the result is called.
func countWrites(b *testing.B, dirs ...string) func() int {
	watcher, err := fsnotify.NewBufferedWatcher(1 << 16)
	for _, dir := range dirs {
		if err == nil {
			err = watcher.Add(dir)
		}
	}
	if err != nil {
		b.Fatal(err)
	}
	return func() int {
		defer watcher.Close()
		return len(watcher.Events)
	}
}

func residentMB(b *testing.B, a *testagent.Agent, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", a.Process.Pid))
	_, rest, _ := strings.Cut(string(status), field+":")
	var kB float64
	if err == nil {
		_, err = fmt.Sscan(rest, &kB)
	}
	if err != nil {
		b.Fatal(err)
	}
	return kB * 1024 / 1e6
}
