//go:build bench

// Package bench_test measures the product against baselines taken in the same run. Each benchmark
// runs once, whatever b.N is, and reports its own figures. docs/performance.md has the method.
package bench_test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// node is a real API server and a real agent, and a run directory with only the agent's kubeconfig.
type node struct {
	*testagent.Node
	b       *testing.B
	agent   *testagent.Agent
	plugin  string
	restore string
	// agentless is a run directory with no socket.
	agentless string
}

// emptyNode has the real plugin in its image, and no agent yet.
func emptyNode(b *testing.B, server *testkube.Server, rules ...rbacv1.PolicyRule) *node {
	n := &node{Node: testagent.NewNode(b, server, rules...), b: b, restore: testenv.Program(b, "iptables-nft-restore")}
	// Nodes run the agent's copy, and a file that the linker has just written is slower to start.
	n.plugin = n.Path("bin/" + netconf.Type)
	n.Must(errors.Join(os.Remove(n.Path("image/"+netconf.Type)), os.Symlink(testenv.Build(b, "istio-cni"), n.Path("image/"+netconf.Type))))
	return n
}

// newNode's agent has ambient mode off. It installs the plugin, and any other programs into bin/other-0 and so on.
func newNode(b *testing.B, others ...string) *node {
	testenv.Root(b)
	n := emptyNode(b, testkube.Start(b))
	for i, program := range others {
		n.Must(os.Symlink(program, n.Path(fmt.Sprint("image/other-", i))))
	}
	n.agent = n.Start("REPAIR_ENABLED=false").WaitReady()
	n.agentless = b.TempDir()
	n.Must(os.WriteFile(n.agentless+"/"+netconf.KubeconfigFile, []byte(n.Read("run/"+netconf.KubeconfigFile)), 0o600))
	return n
}

func (n *node) pod(name string, annotations map[string]string) *corev1.Pod {
	pod := injectedPod(n.Node, name)
	maps.Copy(pod.Annotations, annotations)
	return n.Create(pod)
}

// cost is one process's, with its children's.
type cost struct{ wall, cpu time.Duration }

func measure(cmd *exec.Cmd) (cost, error) {
	start := time.Now()
	out, err := cmd.CombinedOutput()
	wall := time.Since(start)
	if err != nil {
		return cost{}, fmt.Errorf("%v: %w: %s", cmd, err, out)
	}
	usage := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	return cost{wall, time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}, nil
}

func (n *node) measure(cmd *exec.Cmd) cost {
	c, err := measure(cmd)
	n.Must(err)
	return c
}

// baseline is B: one bare restore of the 20 rules that Istio gives a default pod.
func (n *node) baseline(ns sandbox) (c cost) {
	rules := []string{"*nat", "-N ISTIO_INBOUND", "-N ISTIO_IN_REDIRECT", "-N ISTIO_OUTPUT", "-N ISTIO_REDIRECT",
		"-A PREROUTING -p tcp -j ISTIO_INBOUND", "-A OUTPUT -j ISTIO_OUTPUT"}
	add := func(chain, format string, args ...any) {
		rules = append(rules, "-A ISTIO_"+chain+" "+fmt.Sprintf(format, args...))
	}
	for _, port := range []int{15008, 15020, 15021, 15090} {
		add("INBOUND", "-p tcp -m tcp --dport %d -j RETURN", port)
	}
	add("INBOUND", "-p tcp -j ISTIO_IN_REDIRECT")
	add("IN_REDIRECT", "-p tcp -j REDIRECT --to-ports 15006")
	for _, protocol := range []string{"tcp", "udp"} {
		add("OUTPUT", "-p %s -m %[1]s --dport 15020 -j RETURN", protocol)
	}
	add("OUTPUT", "-s 127.0.0.6/32 -o lo -j RETURN")
	for _, owner := range []string{"--uid-owner 1337", "--gid-owner 1337"} {
		add("OUTPUT", "! -d 127.0.0.1/32 -o lo -p tcp -m tcp ! --dport 15008 -m owner %s -j ISTIO_IN_REDIRECT", owner)
		add("OUTPUT", "-o lo -m owner ! %s -j RETURN", owner)
		add("OUTPUT", "-m owner %s -j RETURN", owner)
	}
	add("OUTPUT", "-d 127.0.0.1/32 -j RETURN")
	add("OUTPUT", "-j ISTIO_REDIRECT")
	add("REDIRECT", "-p tcp -j REDIRECT --to-ports 15001")

	cmd := exec.Command(n.restore, "--noflush")
	cmd.Stdin = strings.NewReader(strings.Join(rules, "\n") + "\nCOMMIT\n")
	n.Must(ns.Do(func() (err error) {
		c, err = measure(cmd)
		return err
	}))
	return c
}

// contender is one of the things that a benchmark times.
type contender struct {
	name string
	run  func() time.Duration
}

// interleave returns each contender's median in nanoseconds. They take turns, and each round starts with
// another, so that a change in the machine's speed slows them all alike.
func interleave(rounds int, contenders ...contender) map[string]float64 {
	times := map[string][]time.Duration{}
	for round := range rounds {
		for i := range contenders {
			c := contenders[(i+round)%len(contenders)]
			times[c.name] = append(times[c.name], c.run())
		}
	}
	medians := map[string]float64{}
	for name, all := range times {
		medians[name] = median(all)
	}
	return medians
}

func (n *node) baselineContender() contender {
	return contender{"B", func() time.Duration { return n.baseline(n.sandbox()).wall }}
}

// reportTimes reports each time in milliseconds, and as a multiple of the one named B.
func reportTimes(b *testing.B, times map[string]float64) {
	b.ReportMetric(0, "ns/op")
	for name, nanoseconds := range times {
		b.ReportMetric(milliseconds(nanoseconds), name+"-ms")
		if name != "B" {
			b.ReportMetric(nanoseconds/times["B"], name+"/B")
		}
	}
}

func median[T time.Duration | int64](values []T) float64 {
	return float64(slices.Sorted(slices.Values(values))[len(values)/2])
}

func milliseconds(nanoseconds float64) float64 { return nanoseconds / float64(time.Millisecond) }
