//go:build kernels

package doctor

import (
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func TestTheDoctorNamesModulesOnDebiansKernel(t *testing.T) {
	testenv.InGuest(t, "ipv6.disable=1", func(guest testenv.Guest) {
		restore := guest.RemoveModules("nft_tproxy", "nft_ct", "nft_compat", "ip_tables")
		c, tried := configWith(t, netconf.Entry{Backend: "nftables"}), tryBackends(t.Context())
		wantCheck(t, kernelBackends(tried), Pass, "supports nftables;", "nft_compat (for iptables-nft), ip_tables (for iptables-legacy)")
		wantCheck(t, c.capture(t.Context(), host{}, tried), Warn, "DNS capture would be refused", "module nft_ct (for nftables)",
			"TPROXY would be refused", "nft_tproxy (for nftables)", "IPv6 is turned off", "modprobe")
		restore()
		wantCheck(t, c.capture(t.Context(), host{}, tried), Pass, "DNS capture by nftables", "TPROXY by nftables")
	})
}
