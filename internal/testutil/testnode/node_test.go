//go:build e2e

package testnode

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The other tests trust these verdicts, so here they are checked against rules that are not the product's.
func TestNodeTellsWhereConnectionsGoAndLeavesNothing(t *testing.T) {
	var n *Node
	t.Run("running", func(t *testing.T) {
		n = Start(t)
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
		n.reset(t)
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
