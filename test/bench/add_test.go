//go:build bench

package bench_test

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testrelease"
)

var backends = map[string]bool{"iptables": false, "nftables": true}

// adding times the ADD that a program makes of a pod, each time in a fresh sandbox.
func (n *node) adding(name, program string, pod *corev1.Pod, runDir string, nftables bool) contender {
	return contender{name, func() time.Duration {
		cmd := n.add(pod, n.sandbox(), runDir, nftables)
		cmd.Path = program
		return n.measure(cmd).wall
	}}
}

// BenchmarkAdd times each kind of whole-process ADD with ambient mode off.
func BenchmarkAdd(b *testing.B) {
	const rounds = 101
	n := newNode(b)
	mesh, plain := n.pod("mesh", nil), n.MeshPod("plain")
	plain.Annotations = nil
	reportTimes(b, interleave(rounds, n.baselineContender(),
		n.adding("iptables", n.plugin, mesh, n.Path("run"), false),
		n.adding("nftables", n.plugin, mesh, n.Path("run"), true),
		n.adding("no-agent", n.plugin, mesh, n.agentless, false),
		n.adding("plain", n.plugin, plain, n.Path("run"), false)))
	// The figures mean nothing unless each kind took the path that it is named for.
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="captured",step="agent"}`, 2*rounds)
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="skipped",step="annotations"}`, rounds)

	info, err := os.Stat(n.plugin)
	n.Must(err)
	b.ReportMetric(float64(info.Size())/1e6, "binary-MB")
}

// BenchmarkAgainstRelease gives a mesh pod's ADD as a multiple of the last release's. Both plugins are
// installed by the working tree's agent, and ask it.
func BenchmarkAgainstRelease(b *testing.B) {
	const rounds = 201
	n := newNode(b, testrelease.Build(b).Program("istio-cni"))
	pod := n.pod("mesh", nil)
	for backend, nftables := range backends {
		times := interleave(rounds,
			n.adding("now", n.plugin, pod, n.Path("run"), nftables),
			n.adding("release", n.Path("bin/other-0"), pod, n.Path("run"), nftables))
		b.ReportMetric(times["now"]/times["release"], backend+"/release")
	}
	n.agent.WaitMetric(`istio_cni_plugin_adds_total{result="captured",step="agent"}`, 4*rounds)
	b.ReportMetric(0, "ns/op")
}

// BenchmarkAgainstIstio times the plugin beside Istio's own, if ISTIO_CNI_TEST_ISTIO names the folder that has it.
func BenchmarkAgainstIstio(b *testing.B) {
	const rounds = 51
	folder := os.Getenv("ISTIO_CNI_TEST_ISTIO")
	if folder == "" {
		b.Skip("set ISTIO_CNI_TEST_ISTIO to a folder that has Istio's istio-cni")
	}
	n := newNode(b, filepath.Join(folder, "istio-cni"))
	mesh, plain := n.pod("mesh", nil), n.MeshPod("plain")
	plain.Annotations, plain.Spec.InitContainers, plain.Spec.Containers = nil, nil, plain.Spec.Containers[:1]
	plain = n.Create(plain)
	contenders := []contender{n.baselineContender()}
	for prefix, program := range map[string]string{"": n.plugin, "istio-": n.Path("bin/other-0")} {
		for backend, nftables := range backends {
			// Istio's plugin passes a pod that it cannot look up, which would be quick.
			s := n.sandbox()
			cmd := n.add(mesh, s, n.Path("run"), nftables)
			cmd.Path = program
			n.measure(cmd)
			if rules, err := s.Run("", testenv.Program(b, "nft"), "list", "ruleset"); err != nil || !strings.Contains(rules, "15001") {
				b.Fatalf("%s did not capture the pod on %s: %v\n%s", program, backend, err, rules)
			}
			contenders = append(contenders, n.adding(prefix+backend, program, mesh, n.Path("run"), nftables))
		}
		contenders = append(contenders, n.adding(prefix+"plain", program, plain, n.Path("run"), false))
	}
	reportTimes(b, interleave(rounds, contenders...))
}

// BenchmarkCheck gives ADD and then CHECK, which is how CRI-O starts each pod, as a multiple of the ADD alone.
// The pod has both families, and every setting that adds a table or a chain.
func BenchmarkCheck(b *testing.B) {
	const rounds = 51
	n := newNode(b)
	pod := injectedPod(n.Node, "everything")
	maps.Copy(pod.Annotations, map[string]string{
		sidecar.InterceptionMode: "TPROXY", sidecar.ExcludeOutboundIPRanges: "198.51.100.0/24,2001:db8:1::/48",
		sidecar.IncludeOutboundPorts: "8080", sidecar.ExcludeOutboundPorts: "5432",
		sidecar.ExcludeInterfaces: "net1", sidecar.RerouteVirtualInterfaces: "docker0",
	})
	for _, name := range []string{"ISTIO_META_DNS_CAPTURE", "INVALID_DROP", "ISTIO_DUAL_STACK"} {
		pod.Spec.Containers[1].Env = append(pod.Spec.Containers[1].Env, corev1.EnvVar{Name: name, Value: "true"})
	}
	pod = n.Create(pod)
	for backend, nftables := range backends {
		block := pluginBlock{RunDir: n.Path("run"), Nftables: nftables}
		var add, both []time.Duration
		var s sandbox
		for range rounds {
			s = n.sandbox(podIPv4, podIPv6)
			added := n.measure(n.call("ADD", pod, s, block)).wall
			add, both = append(add, added), append(both, added+n.measure(n.call("CHECK", pod, s, block)).wall)
		}
		// A CHECK that looked at nothing would be quick too.
		_, err := s.Run("", testenv.Program(b, "nft"), "flush", "ruleset")
		n.Must(err)
		if _, err := measure(n.call("CHECK", pod, s, block)); err == nil {
			b.Errorf("CHECK passes a pod that has lost its %s rules", backend)
		}
		b.ReportMetric(milliseconds(median(add)), backend+"-ADD-ms")
		b.ReportMetric(median(both)/median(add), backend+"-ADD+CHECK/ADD")
	}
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
	for backend, native := range backends {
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
