package nftables

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// A sidecar's rules stand in for the policy's own here, because they have sets of both families.
func TestAnInetTableHoldsBothFamilies(t *testing.T) {
	var ranges []string
	for i := range 2 * maxPlainList {
		ranges = append(ranges, fmt.Sprintf("192.0.2.%d", 2*i), fmt.Sprintf("2001:db8:%d::/64", i))
	}
	rules := capture.Rules(testnet.Mesh(t, testnet.Settings{
		capture.ExcludeOutboundRanges: strings.Join(ranges, ","), capture.ExcludeOutboundPorts: "1,3,5,7,9", capture.DNSCapture: "*",
	}), capture.IPv4, capture.IPv6)
	d, nft, loaded, written := Driver{netfilter.Ambient}, testenv.Program(t, "nft"), testnet.Empty(t), testnet.Empty(t)

	_, loadErr := loaded.Run(string(Text(d.Policy, rules)), nft, "-f", "-")
	check := func() error { return d.Check(t.Context(), rules) }
	createErr := written.Do(func() error { return d.Create(t.Context(), rules) })
	fromText, listErr := loaded.Run("", nft, "list", "ruleset")
	fromNetlink, _ := written.Run("", nft, "list", "ruleset")
	if err := errors.Join(loadErr, createErr, listErr, loaded.Do(check), written.Do(check)); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(fromText, fromNetlink); diff != "" {
		t.Errorf("nft lists them differently (-text +netlink):\n%s", diff)
	}
	if tables, _ := written.Run("", nft, "list", "tables"); tables != "table inet istio-ambient-raw\ntable inet istio-ambient-nat\n" {
		t.Errorf("the tables are:\n%s", tables)
	}
}

func TestAChainUnderItsIptablesNameIsDamage(t *testing.T) {
	f, d := testnet.NewFixture(t, capture.IPv4), Driver{netfilter.Ambient}
	f.EnrolAsIstio(netfilter.Nftables)
	f.Run("rename chain inet istio-ambient-nat istio-output ISTIO_OUTPUT", "nft", "-f", "-")
	var live capture.Ruleset
	err := f.Pod.Do(func() (err error) {
		live, err = d.Read(t.Context())
		return err
	})
	if nat := live.Table(capture.TableID{Family: capture.IPv4, Name: capture.NAT}); err != nil || !isDamaged(nat) {
		t.Errorf("got %+v, %v", nat, err)
	}
}
