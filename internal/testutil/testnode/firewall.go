package testnode

import (
	"fmt"
	"testing"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
)

// ProcDir returns the /proc directory of a process, given its id in the node, as a path that the test can read.
func (n *Node) ProcDir(pid string) string { return n.proc("root/proc/" + pid) }

// flushRules removes every rule and chain in the network namespace that it runs in, on each backend.
const flushRules = `nft flush ruleset
for family in ip ip6; do
  for table in $(cat /proc/net/${family}_tables_names 2>/dev/null); do
    printf '*%s\nCOMMIT\n' "$table" | ${family}tables-legacy-restore --wait
  done
done
`

// ReloadFirewall removes every rule in the node's own network namespace, as a firewall manager does when it
// reloads. Then it puts back those of the kubernetes Service, as kube-proxy would. The ipsets stay.
func (n *Node) ReloadFirewall(t testing.TB) {
	t.Helper()
	service := fmt.Sprintf(`for chain in PREROUTING OUTPUT; do
  iptables --wait -t nat -A $chain -d %s -p tcp --dport 443 -j DNAT --to %s:6443
done`, apiService, IP4)
	n.Run(t, "sh", "-ec", flushRules+service)
}

// FlushIPSets empties each of the node's ipsets.
func (n *Node) FlushIPSets(t testing.TB) {
	t.Helper()
	for _, name := range n.IPSets(t) {
		check(t, ns.WithNetNSPath(n.proc("ns/net"), func(ns.NetNS) error { return netlink.IpsetFlush(name) }))
	}
}

// FlushRulesOf removes every rule in the network namespace of a pod's process, given its id in the node.
func (n *Node) FlushRulesOf(t testing.TB, pid string) {
	t.Helper()
	n.Run(t, "nsenter", "--net", "--target", pid, "sh", "-ec", flushRules)
}

// IPSetEntries returns the addresses in all of the node's ipsets.
func (n *Node) IPSetEntries(t testing.TB) (addresses []string) {
	t.Helper()
	for _, name := range n.IPSets(t) {
		check(t, ns.WithNetNSPath(n.proc("ns/net"), func(ns.NetNS) error {
			set, err := netlink.IpsetList(name)
			if err != nil {
				return err
			}
			for _, entry := range set.Entries {
				addresses = append(addresses, entry.IP.String())
			}
			return nil
		}))
	}
	return addresses
}
