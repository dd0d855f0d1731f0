package dataplane

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
)

// The test stands in for containerd. It starts CNI's real loopback plugin late, beside a second run of
// this test binary that writes the rules, so that the two are children of one process.
func TestALateLoopbackPluginDoesNotFailTheSandbox(t *testing.T) {
	if path, isChild := strings.CutPrefix(flag.Arg(0), "pod="); isChild {
		netns, err := Open(path)
		if err == nil {
			_, err = netns.Apply(t.Context(), Sidecar{Config: mesh(t, nil)}, Options{Backends: only(netfilter.Nftables), AwaitLoopbackPlugin: true})
		}
		if err != nil {
			t.Fatal(err)
		}
		return
	}
	loopback := testenv.Build(t, "github.com/containernetworking/plugins/plugins/main/loopback")
	for name, tc := range map[string]struct {
		lo, script string
		// anonymous hides the plugin's process until it runs, as when the runtime has yet to start it.
		anonymous bool
	}{
		"it has not been started":         {"down", "sleep 0.3; export CNI_IFNAME=lo; exec " + loopback, true},
		"it is slow, and lo is up early":  {"up", "sleep 0.3; " + loopback, false},
		"the runtime brings lo up itself": {"down", "sleep 1.2; nsenter --net=$CNI_NETNS ip link set lo up", true},
	} {
		t.Run(name, func(t *testing.T) {
			p := open(t, testnet.NewFixture(t, v4, v6), netfilter.Nftables)
			p.Run("", "ip", "link", "set", "lo", tc.lo)
			late := exec.Command("sh", "-c", tc.script)
			late.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "CNI_COMMAND=ADD", "CNI_CONTAINERID=c0ffee", "CNI_PATH=/none", "CNI_NETNS=" + p.Pod.Path}
			if !tc.anonymous {
				late.Env = append(late.Env, "CNI_IFNAME=lo")
			}
			var said bytes.Buffer
			late.Stdin, late.Stdout, late.Stderr = strings.NewReader(`{"cniVersion":"0.3.1","name":"cni-loopback","type":"loopback"}`), &said, &said
			if err := late.Start(); err != nil {
				t.Fatal(err)
			}
			out, err := exec.Command(os.Args[0], "-test.run", "^TestALateLoopbackPlugin", "pod="+p.Pod.Path).CombinedOutput()
			if lateErr := late.Wait(); lateErr != nil || err != nil {
				t.Fatalf("the loopback plugin: %v: %s\nours: %v: %s", lateErr, &said, err, out)
			}
			if addrs := p.Run("", "ip", "addr", "show", "lo"); !strings.Contains(addrs, "::6/128") {
				t.Errorf("lo has:\n%s", addrs)
			}
			p.WantCaptured(true)
		})
	}
}
