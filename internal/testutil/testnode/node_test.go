//go:build e2e

package testnode

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// The other tests trust these verdicts, so here they are checked against rules that are not the product's.
func TestNodeTellsWhereConnectionsGoAndLeavesNothing(t *testing.T) {
	var n *Node
	t.Run("running", func(t *testing.T) {
		n = StartOn(t, Containerd2)
		pod := n.StartPod(t, SidecarPod("a"))
		if n.StartedCaptured(t, pod) {
			t.Error("a pod with no rules counts as having started captured")
		}
		n.ExpectUncaptured(t, pod, IPv4, IPv6)
		for _, iptables := range []string{"iptables", "ip6tables"} {
			n.InNetns(t, pod, iptables, "-t", "nat", "-A", "OUTPUT", "-p", "tcp", "-j", "REDIRECT", "--to-ports", "15001").Must(t)
			n.InNetns(t, pod, iptables, "-t", "nat", "-A", "PREROUTING", "-p", "tcp", "-j", "REDIRECT", "--to-ports", "15006").Must(t)
		}
		n.ExpectCaptured(t, pod, IPv4, IPv6)
		if got := n.Outbound(t, pod, "udp", IP4+":53"); got != Outside {
			t.Errorf("a DNS query reached %q, want %q", got, Outside)
		}
		n.InNetns(t, pod, "iptables", "-t", "nat", "-A", "OUTPUT", "-p", "udp", "-j", "REDIRECT", "--to-ports", "15053").Must(t)
		if got := n.Outbound(t, pod, "udp", IP4+":53"); got != ProxyDNS {
			t.Errorf("a redirected DNS query reached %q, want %q", got, ProxyDNS)
		}

		resume := n.PauseAPIServer(t)
		if result := n.Try("timeout", "1", "kubectl", "get", "--raw", "/readyz"); result.Code == 0 {
			t.Error("the paused API server answered")
		}
		resume()

		t.Run("a second node joins", func(t *testing.T) { testJoin(t, n) })
		t.Run("it reboots", func(t *testing.T) { testReboot(t, n, pod) })
	})
	if n == nil {
		return
	}
	if _, err := os.Stat(n.Dir); err == nil {
		t.Errorf("%s is left", n.Dir)
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, _ os.DirEntry, _ error) error { // others' cgroups come and go
		if strings.HasSuffix(path, filepath.Base(n.Dir)) {
			t.Errorf("%s is left", path)
		}
		return nil
	})
}

func testJoin(t *testing.T, n *Node) {
	second := n.Join(t, Registration{
		Labels: map[string]string{"pool": "new"},
		Taints: []corev1.Taint{{Key: "example.com/new", Effect: corev1.TaintEffectPreferNoSchedule}},
	})
	pod := PlainPod("b")
	pod.Spec.NodeSelector = map[string]string{"pool": "new"}
	pod = second.StartPod(t, pod)
	second.PID(t, pod, "app")
	n.ExpectUncaptured(t, pod, IPv4, IPv6) // from the first node, so across the link
	if taints := n.Kubectl(t, "get", "node", JoinedName, "-o", "jsonpath={.spec.taints}"); !strings.Contains(taints, "example.com/new") {
		t.Errorf("its taints are %s", taints)
	}
	n.Kubectl(t, "get", "mutatingadmissionpolicies.v1beta1.admissionregistration.k8s.io")
}

func testReboot(t *testing.T, n *Node, pod *corev1.Pod) {
	n.Run(t, "touch", "/run/before", "/etc/before")
	n.Reboot(t, func() { check(t, n.WritePrimary(PrimaryRevision(1))) })
	n.Run(t, "sh", "-ec", "test ! -e /run/before; test -e /etc/before; grep -q revision /etc/cni/net.d/"+PrimaryFile)
	n.ExpectUncaptured(t, n.WaitForNewSandbox(t, pod))
}
