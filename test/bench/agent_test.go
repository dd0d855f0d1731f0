//go:build bench

package bench_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

const (
	agentLocalPods  = 250
	agentRemotePods = 10000
	agentNamespaces = 2000
	// agentIdle spans two rounds of repair's checks and a dozen of the installer's polls.
	agentIdle = 65 * time.Second
)

// BenchmarkAgent reports what the agent costs a node with 250 mesh pods, each in a real namespace that
// the agent repairs and then keeps checking. It runs once, whatever b.N is.
func BenchmarkAgent(b *testing.B) {
	testenv.Root(b)
	server := testkube.Start(b)
	n := testagent.NewNode(b, server, testagent.WatchDaemonSet(),
		testagent.Rule("", "nodes", "list", "watch"), testagent.Rule("", "namespaces", "get", "list", "watch"))
	plugin, err := os.ReadFile(testenv.Build(b, "istio-cni"))
	n.Must(err)
	n.Write("image/istio-cni", string(plugin))
	proc := testagent.NewProc(b, n.Path("proc"))
	for i := range agentLocalPods {
		pod := n.Create(injectedPod(n, fmt.Sprint("local-", i)))
		proc.Add(testagent.PodCgroup(pod.UID), testagent.NewNetns(b, "198.51.100.7/24"))
	}
	proxy := n.UseProxy()
	start := func() *testagent.Agent {
		a := n.Start("REPAIR_REPAIR_PODS=true").WaitReady()
		a.WaitMetric(`istio_cni_mesh_pods{state="captured"}`, agentLocalPods)
		return a
	}
	a := start()
	n.Eventually("its Events are sent", func() bool { return len(proxy.Requests()) > agentLocalPods })
	time.Sleep(time.Second)

	reportFootprint(b, a, proxy)
	a.Stop()
	b.ReportMetric(residentMB(b, start(), "VmRSS"), "MB-restarted")
}

// BenchmarkAgentAmbient is BenchmarkAgent for 250 ambient pods, in a cluster of 2,000 namespaces.
func BenchmarkAgentAmbient(b *testing.B) {
	testenv.Root(b)
	n := newAmbientNode(b, testkube.Start(b), false)
	createMany(b, agentNamespaces, func(i int) error {
		_, err := n.Server.Client.CoreV1().Namespaces().Create(b.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
			Name:        fmt.Sprint("team-", i),
			Labels:      map[string]string{ambient.ModeLabel: "ambient", "team": fmt.Sprint("team-", i), "pod-security.kubernetes.io/enforce": "baseline"},
			Annotations: map[string]string{corev1.LastAppliedConfigAnnotation: strings.Repeat("x", 300)},
		}}, metav1.CreateOptions{})
		return err
	})
	n.startAgent()
	n.startZtunnel(true)
	for range agentLocalPods {
		pod, s := n.createPod(true)
		n.measure(n.call("ADD", pod, s, n.block))
		n.run(pod, s)
	}
	n.agent.WaitMetric(enrolledPods, agentLocalPods)
	// The first check of each pod reads its rules with iptables. Later ones do not, and those are the idle state.
	time.Sleep(2 * ambientCheckInterval)
	reportFootprint(b, n.agent, n.proxy)
	n.agent.Stop()
	n.startAgent()
	n.agent.WaitMetric(enrolledPods, agentLocalPods)
	b.ReportMetric(residentMB(b, n.agent, "VmRSS"), "MB-restarted")
}

// reportFootprint leaves the agent idle, and then fills the cluster's other nodes with pods.
func reportFootprint(b *testing.B, a *testagent.Agent, proxy *testkube.Proxy) {
	writes := countWrites(b, a.Path("bin"), a.Path("net.d"), a.Path("run"))
	asked, cpu := len(proxy.Requests()), a.Metric("process_cpu_seconds_total")
	time.Sleep(agentIdle)
	b.ReportMetric(float64(len(proxy.Requests())-asked), "idle-requests")
	b.ReportMetric(float64(writes()), "idle-writes")
	b.ReportMetric((a.Metric("process_cpu_seconds_total")-cpu)*1000/agentIdle.Seconds(), "idle-millicores")
	b.ReportMetric(a.Metric("process_open_fds"), "descriptors")
	b.ReportMetric(a.Metric("go_goroutines"), "goroutines")
	b.ReportMetric(residentMB(b, a, "VmRSS"), "MB")
	b.ReportMetric(residentMB(b, a, "RssAnon"), "MB-private")

	createMany(b, agentRemotePods, func(i int) error {
		pod := a.MeshPod(fmt.Sprint("remote-", i))
		pod.Spec.NodeName = fmt.Sprint("other-", i%100)
		_, err := a.Server.Client.CoreV1().Pods(a.Name).Create(b.Context(), pod, metav1.CreateOptions{})
		return err
	})
	b.ReportMetric(residentMB(b, a, "VmRSS"), "MB-with-10k-elsewhere")
	b.ReportMetric(residentMB(b, a, "VmHWM"), "MB-peak")
	b.ReportMetric(0, "ns/op")
}

func createMany(b *testing.B, count int, create func(i int) error) {
	var creating errgroup.Group
	creating.SetLimit(8)
	for i := range count {
		creating.Go(func() error { return create(i) })
	}
	if err := creating.Wait(); err != nil {
		b.Fatal(err)
	}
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
