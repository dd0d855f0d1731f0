//go:build bench

package bench_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
)

// sandbox is a pod's network namespace as the primary CNI leaves it.
type sandbox struct {
	*testnet.Namespace
	addrs []netip.Prefix
}

var (
	podIPv4 = netip.MustParsePrefix("192.0.2.2/24")
	podIPv6 = netip.MustParsePrefix("2001:db8::2/64")
)

// sandbox makes a fresh one with these addresses, or else with podIPv4. It lasts to the end, so that its
// teardown slows no other run.
func (n *node) sandbox(addrs ...netip.Prefix) sandbox {
	if len(addrs) == 0 {
		addrs = []netip.Prefix{podIPv4}
	}
	s := sandbox{testnet.Empty(n.b), addrs}
	n.Must(s.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "eth0"
		link := netlink.NewVeth(attrs)
		link.PeerName = "far"
		errs := []error{netlink.LinkAdd(link), netlink.LinkSetUp(link)}
		for _, prefix := range addrs {
			addr, err := netlink.ParseAddr(prefix.String())
			errs = append(errs, err, netlink.AddrAdd(link, addr))
		}
		return errors.Join(errs...)
	}))
	return s
}

// pluginBlock is the part of the plugin's configuration that the benchmarks vary.
type pluginBlock struct {
	RunDir   string `json:"cni_agent_run_dir"`
	Nftables bool   `json:"native_nftables"`
	Ambient  bool   `json:"ambient_enabled"`
}

// call is one of the plugin's verbs as containerd runs it.
func (n *node) call(verb string, pod *corev1.Pod, s sandbox, block pluginBlock) *exec.Cmd {
	annotations := map[string]string{"kubernetes.io/config.source": "api"}
	maps.Copy(annotations, pod.Annotations)
	previous := current.Result{CNIVersion: "1.0.0", Interfaces: []*current.Interface{{Name: "eth0"}}}
	for _, prefix := range s.addrs {
		addr, err := netlink.ParseIPNet(prefix.String())
		n.Must(err)
		previous.IPs = append(previous.IPs, &current.IPConfig{Address: *addr, Interface: new(0)})
	}
	config, err := json.Marshal(struct {
		pluginBlock
		CNIVersion    string                       `json:"cniVersion"`
		Name          string                       `json:"name"`
		Type          string                       `json:"type"`
		RuntimeConfig map[string]map[string]string `json:"runtimeConfig"`
		PrevResult    *current.Result              `json:"prevResult"`
	}{block, "1.0.0", "k8s", netconf.Type, map[string]map[string]string{netconf.PodAnnotationsCapability: annotations}, &previous})
	n.Must(err)
	cmd := exec.Command(n.plugin)
	cmd.Stdin = bytes.NewReader(config)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "CNI_COMMAND=" + verb, "CNI_CONTAINERID=c0ffee", "CNI_IFNAME=eth0", "CNI_PATH=/opt/cni/bin", "CNI_NETNS=" + s.Path,
		fmt.Sprintf("CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s", pod.Namespace, pod.Name, pod.UID)}
	return cmd
}

// add is an ADD with ambient mode off.
func (n *node) add(pod *corev1.Pod, s sandbox, runDir string, nftables bool) *exec.Cmd {
	return n.call("ADD", pod, s, pluginBlock{RunDir: runDir, Nftables: nftables})
}
