//go:build bench

package bench_test

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/internal/testutil/testrelease"
)

// BenchmarkAdd gives each kind of whole-process ADD as a multiple of the baseline, from interleaved runs.
func BenchmarkAdd(b *testing.B) {
	const rounds = 101
	n := newNode(b)
	mesh, plain := n.pod("mesh", nil), n.MeshPod("plain")
	plain.Annotations = nil
	kinds := []struct {
		name string
		run  func(*testnet.Namespace) cost
	}{
		{"B", n.baseline},
		{"iptables", func(ns *testnet.Namespace) cost { return n.measure(n.add(mesh, ns, n.Path("run"), false)) }},
		{"nftables", func(ns *testnet.Namespace) cost { return n.measure(n.add(mesh, ns, n.Path("run"), true)) }},
		{"no-agent", func(ns *testnet.Namespace) cost { return n.measure(n.add(mesh, ns, n.agentless, false)) }},
		{"plain", func(ns *testnet.Namespace) cost { return n.measure(n.add(plain, ns, n.Path("run"), false)) }},
	}
	times := make([][]time.Duration, len(kinds))
	for round := range rounds {
		for i := range kinds {
			kind := (i + round) % len(kinds)
			times[kind] = append(times[kind], kinds[kind].run(n.sandbox()).wall)
		}
	}
	// The figures mean nothing unless each kind took the path that it is named for.
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="captured",step="agent"}`, 2*rounds)
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="skipped",step="annotations"}`, rounds)

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(milliseconds(median(times[0])), "B-ms")
	for i, kind := range kinds[1:] {
		b.ReportMetric(median(times[i+1])/median(times[0]), kind.name+"/B")
	}
	info, err := os.Stat(n.plugin)
	n.Must(err)
	b.ReportMetric(float64(info.Size())/1e6, "binary-MB")
}

// BenchmarkAgainstRelease gives a mesh pod's ADD as a multiple of the last release's, from interleaved
// runs. Both plugins are installed by the working tree's agent, and ask it.
func BenchmarkAgainstRelease(b *testing.B) {
	const rounds = 201
	n := newNode(b, testrelease.Build(b).Program("istio-cni"))
	pod, plugins := n.pod("mesh", nil), [2]string{n.plugin, n.Path("bin/other-0")}
	for backend, native := range map[string]bool{"iptables": false, "nftables": true} {
		var times [2][]time.Duration
		for round := range rounds {
			for i := range plugins {
				which := (i + round) % len(plugins)
				cmd := n.add(pod, n.sandbox(), n.Path("run"), native)
				cmd.Path = plugins[which]
				times[which] = append(times[which], n.measure(cmd).wall)
			}
		}
		b.ReportMetric(median(times[0])/median(times[1]), backend+"/release")
	}
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="captured",step="agent"}`, 4*rounds)
	b.ReportMetric(0, "ns/op")
}

// BenchmarkBurst starts a full node's worth of ADDs at once, and compares their CPU with that of the same ADDs one by one.
func BenchmarkBurst(b *testing.B) {
	const pods, rounds = 110, 3
	n := newNode(b)
	pod := n.pod("mesh", nil)
	var single, together, elapsed []time.Duration
	for range rounds {
		var cpu time.Duration
		var cmds []*exec.Cmd
		for range pods {
			cpu += n.measure(n.add(pod, n.sandbox(), n.Path("run"), false)).cpu
			cmds = append(cmds, n.add(pod, n.sandbox(), n.Path("run"), false))
		}
		single = append(single, cpu)

		costs, start := make([]cost, pods), time.Now()
		var running sync.WaitGroup
		for i, cmd := range cmds {
			running.Go(func() {
				var err error
				if costs[i], err = measure(cmd); err != nil {
					b.Error(err)
				}
			})
		}
		running.Wait()
		elapsed, cpu = append(elapsed, time.Since(start)), 0
		for _, c := range costs {
			cpu += c.cpu
		}
		together = append(together, cpu)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(together)/median(single), "burst/single-CPU")
	b.ReportMetric(milliseconds(median(elapsed)), "burst-ms")
}

// ranges is a list of prefixes that neither touch nor hold any address that a benchmark calls.
func ranges(count int) string {
	var list []string
	for i := range count {
		list = append(list, fmt.Sprintf("10.%d.%d.0/24", i/128, i%128*2))
	}
	return strings.Join(list, ",")
}

// BenchmarkLongLists compares an ADD with 10,000 excluded ranges to one with 1,000.
func BenchmarkLongLists(b *testing.B) {
	const rounds = 9
	n := newNode(b)
	for backend, native := range map[string]bool{"iptables": false, "nftables": true} {
		var times [2][]time.Duration
		var memory [2][]int64
		for round := range rounds {
			for i, count := range []int{1000, 10000} {
				pod := n.pod(fmt.Sprintf("%s-%d-%d", backend, round, count), map[string]string{sidecar.ExcludeOutboundIPRanges: ranges(count)})
				times[i] = append(times[i], n.measure(n.add(pod, n.sandbox(), n.Path("run"), native)).wall)
				memory[i] = append(memory[i], n.peakKB(n.add(pod, n.sandbox(), n.Path("run"), native)))
			}
		}
		b.ReportMetric(milliseconds(median(times[1])), backend+"-10k-ms")
		b.ReportMetric(median(times[1])/median(times[0]), backend+"-10k/1k-time")
		b.ReportMetric(median(memory[1])/median(memory[0]), backend+"-10k/1k-memory")
	}
	b.ReportMetric(0, "ns/op")
}

// peakKB runs cmd under GNU time: a child of this process would count this process's memory as its own.
func (n *node) peakKB(cmd *exec.Cmd) int64 {
	var report strings.Builder
	cmd.Path, cmd.Stderr = testenv.Program(n.b, "time"), &report
	cmd.Args = append([]string{"time", "-f", "%M"}, cmd.Args...)
	n.Must(cmd.Run())
	kB, err := strconv.ParseInt(strings.TrimSpace(report.String()), 10, 64)
	n.Must(err)
	return kB
}
