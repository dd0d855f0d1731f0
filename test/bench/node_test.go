//go:build bench

// Package bench_test measures the product against baselines taken in the same run. Each benchmark
// runs once, whatever b.N is, and reports its own figures. docs/performance.md has the method.
package bench_test

import (
	"bytes"
	"encoding/json"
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

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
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

// newNode's agent installs the plugin, and any other programs into bin/other-0 and so on.
func newNode(b *testing.B, others ...string) *node {
	testenv.Root(b)
	n := &node{Node: testagent.NewNode(b, testkube.Start(b)), b: b, agentless: b.TempDir(),
		restore: testenv.Program(b, "iptables-nft-restore")}
	// Nodes run the agent's copy, and a file that the linker has just written is slower to start.
	n.plugin = n.Path("bin/" + netconf.Type)
	n.Must(errors.Join(os.Remove(n.Path("image/"+netconf.Type)), os.Symlink(testenv.Build(b, "istio-cni"), n.Path("image/"+netconf.Type))))
	for i, program := range others {
		n.Must(os.Symlink(program, n.Path(fmt.Sprint("image/other-", i))))
	}
	n.agent = n.Start("REPAIR_ENABLED=false").WaitReady()
	n.Must(os.WriteFile(n.agentless+"/"+netconf.KubeconfigFile, []byte(n.Read("run/"+netconf.KubeconfigFile)), 0o600))
	return n
}

// sandbox is a fresh IPv4 namespace. It lasts to the end, so that its teardown slows no other run.
func (n *node) sandbox() *testnet.Namespace {
	ns := testnet.Empty(n.b)
	n.Must(ns.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "eth0"
		link := netlink.NewVeth(attrs)
		link.PeerName = "far"
		addr, err := netlink.ParseAddr("192.0.2.2/24")
		return errors.Join(err, netlink.LinkAdd(link), netlink.AddrAdd(link, addr), netlink.LinkSetUp(link))
	}))
	return ns
}

func (n *node) pod(name string, annotations map[string]string) *corev1.Pod {
	pod := injectedPod(n.Node, name)
	maps.Copy(pod.Annotations, annotations)
	return n.Create(pod)
}

// add is the plugin's ADD as containerd runs it.
func (n *node) add(pod *corev1.Pod, ns *testnet.Namespace, runDir string, native bool) *exec.Cmd {
	annotations := map[string]string{"kubernetes.io/config.source": "api"}
	maps.Copy(annotations, pod.Annotations)
	config, err := json.Marshal(map[string]any{
		"cniVersion": "1.0.0", "name": "k8s", "type": netconf.Type, "cni_agent_run_dir": runDir, "native_nftables": native,
		"runtimeConfig": map[string]any{netconf.PodAnnotationsCapability: annotations},
		"prevResult":    json.RawMessage(`{"cniVersion":"1.0.0","interfaces":[{"name":"eth0"}],"ips":[{"address":"192.0.2.2/24","interface":0}]}`),
	})
	n.Must(err)
	cmd := exec.Command(n.plugin)
	cmd.Stdin = bytes.NewReader(config)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "CNI_COMMAND=ADD", "CNI_CONTAINERID=c0ffee", "CNI_IFNAME=eth0", "CNI_PATH=/opt/cni/bin", "CNI_NETNS=" + ns.Path,
		fmt.Sprintf("CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s", pod.Namespace, pod.Name, pod.UID)}
	return cmd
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
func (n *node) baseline(ns *testnet.Namespace) (c cost) {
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

func median[T time.Duration | int64](values []T) float64 {
	return float64(slices.Sorted(slices.Values(values))[len(values)/2])
}

func milliseconds(nanoseconds float64) float64 { return nanoseconds / float64(time.Millisecond) }
