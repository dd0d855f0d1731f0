//go:build bench

package bench_test

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// quiet is a pause in which the agent's watch delivers a new pod and the API server finishes its writes.
// A kubelet takes far longer than this to get from a pod's object to its ADD.
const quiet = 20 * time.Millisecond

// BenchmarkAmbientAdd times the whole-process ADD with ambient mode on, as each node fills up to 101 pods.
func BenchmarkAmbientAdd(b *testing.B) {
	const rounds = 101
	testenv.Root(b)
	server := testkube.Start(b)
	var contenders []contender
	var n *ambientNode
	for backend, nftables := range backends {
		n = newAmbientNode(b, server, nftables)
		n.startAgent()
		n.startZtunnel(true)
		contenders = append(contenders, n.enrolling(backend))
	}
	plain, _ := n.createPod(false)
	requests := 0
	contenders = append(contenders, contender{"plain", func() time.Duration {
		cmd, before := n.call("ADD", plain, n.sandbox(), n.block), len(n.proxy.Requests())
		time.Sleep(quiet)
		took := n.measure(cmd).wall
		requests += len(n.proxy.Requests()) - before
		return took
	}}, contender{"B", func() time.Duration {
		s := n.sandbox()
		time.Sleep(quiet)
		return n.baseline(s).wall
	}})
	reportTimes(b, interleave(rounds, contenders...))
	n.agent.WaitMetric(enrolledPods, rounds)
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="skipped",step="agent"}`, rounds)
	b.ReportMetric(float64(requests), "plain-API-calls")
}

// enrolling times the ADD of a new ambient pod. It waits for the annotation, so that writing it slows no other run.
func (n *ambientNode) enrolling(name string) contender {
	awaitAnnotations := n.watchAnnotations()
	return contender{name, func() time.Duration {
		pod, s := n.createPod(true)
		cmd := n.call("ADD", pod, s, n.block)
		time.Sleep(quiet)
		took := n.measure(cmd).wall
		awaitAnnotations(1)
		n.run(pod, s)
		return took
	}}
}

// BenchmarkAmbientJoin times 100 running pods' way into the mesh, from their namespace's label to the last annotation.
func BenchmarkAmbientJoin(b *testing.B) {
	const pods, rounds = 100, 3
	testenv.Root(b)
	server := testkube.Start(b)
	var contenders []contender
	var baselines []time.Duration
	for backend, nftables := range backends {
		contenders = append(contenders, contender{backend, func() time.Duration {
			n := newAmbientNode(b, server, nftables)
			for range pods {
				n.run(n.createPod(false))
			}
			n.startAgent()
			defer n.agent.Stop()
			defer n.startZtunnel(true).Stop()
			awaitAnnotations := n.watchAnnotations()
			for range 21 {
				baselines = append(baselines, n.baseline(n.sandbox()).wall)
			}

			start := time.Now()
			label := fmt.Appendf(nil, `{"metadata":{"labels":{%q:"ambient"}}}`, ambient.ModeLabel)
			_, err := server.Client.CoreV1().Namespaces().Patch(b.Context(), n.Name, types.MergePatchType, label, metav1.PatchOptions{})
			n.Must(err)
			awaitAnnotations(pods)
			took := time.Since(start)
			n.agent.WaitMetric(enrolledPods, pods)
			return took
		}})
	}
	times := interleave(rounds, contenders...)
	times["B"] = median(baselines)
	reportTimes(b, times)
}

// BenchmarkAmbientSnapshot times a new ztunnel's snapshot of 250 pods, from its start until it is ready. The
// stand-in opens no ports and answers at once, so that nearly all of the time is the agent's.
func BenchmarkAmbientSnapshot(b *testing.B) {
	const rounds = 9
	testenv.Root(b)
	n := newAmbientNode(b, testkube.Start(b), true)
	n.startAgent()
	z := n.startZtunnel(false)
	awaitAnnotations := n.watchAnnotations()
	for range agentLocalPods {
		pod, s := n.createPod(true)
		n.measure(n.call("ADD", pod, s, n.block))
		awaitAnnotations(1)
		n.run(pod, s)
	}
	var times []time.Duration
	for range rounds {
		z.Stop()
		n.agent.WaitMetric(enrolledPods, 0)
		start := time.Now()
		z = n.startZtunnel(false)
		times = append(times, time.Since(start))
		if served := len(z.Workloads()); served != agentLocalPods {
			b.Fatalf("the snapshot has %d of %d pods", served, agentLocalPods)
		}
		n.agent.WaitMetric(enrolledPods, agentLocalPods)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(milliseconds(median(times)), "ms")
	b.ReportMetric(milliseconds(median(times))/agentLocalPods, "ms/pod")
}
