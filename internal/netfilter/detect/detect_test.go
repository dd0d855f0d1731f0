package detect

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

var samePolicy = cmp.Comparer(func(a, b *netfilter.Policy) bool { return a == b })

func TestOnlyAJumpToRulesCountsAsHooked(t *testing.T) {
	const rules = `*mangle
:MINE - [0:0]
-A OUTPUT -j MINE
COMMIT
*nat
:ISTIO_INBOUND - [0:0]
:ISTIO_OUTPUT - [0:0]
:MINE - [0:0]
-A PREROUTING -j ISTIO_INBOUND
-A PREROUTING -j MINE
-A OUTPUT -o x0 -j RETURN
-A OUTPUT -j ISTIO_OUTPUT
-A ISTIO_OUTPUT -m owner --uid-owner 7 -j RETURN
-A MINE -j RETURN
COMMIT
`
	for program, want := range map[string]Table{
		"iptables-nft":     {TableID: capture.TableID{Family: capture.IPv4}, Backend: netfilter.IptablesNFT},
		"ip6tables-nft":    {TableID: capture.TableID{Family: capture.IPv6}, Backend: netfilter.IptablesNFT},
		"iptables-legacy":  {TableID: capture.TableID{Family: capture.IPv4}, Backend: netfilter.IptablesLegacy},
		"ip6tables-legacy": {TableID: capture.TableID{Family: capture.IPv6}, Backend: netfilter.IptablesLegacy},
	} {
		pod := testnet.Empty(t)
		if _, err := pod.Run(rules, testenv.Program(t, program+"-restore")); err != nil {
			t.Fatal(err)
		}
		var got Tables
		err := pod.Do(func() (err error) {
			got, err = Scan()
			return err
		})
		want.Policy, want.Name, want.Hooked = netfilter.Sidecar, capture.NAT, []capture.ChainName{capture.Output}
		if diff := cmp.Diff(Tables{want}, got, cmpopts.IgnoreFields(Table{}, "Chains", "listed"), samePolicy); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", program, err, diff)
		}
	}
}

func TestThePolicyIsNamed(t *testing.T) {
	const shared, ambient, sidecar = "-N ISTIO_OUTPUT\n", "-N ISTIO_PRERT\n", "-N ISTIO_INBOUND\n"
	for name, tc := range map[string]struct{ mangle, nat, want string }{
		"a sidecar's chain":                    {"", shared + sidecar, "nat:sidecar"},
		"an ambient chain":                     {"", shared + ambient, "nat:ambient"},
		"what is left without the shared one":  {"", ambient, "nat:ambient"},
		"the shared chain alone":               {"", shared, "nat:sidecar"},
		"the shared chain beside ambient ones": {ambient, shared, "mangle:ambient nat:ambient"},
		"a table for each":                     {ambient, shared + sidecar, "mangle:ambient nat:sidecar"},
		"both in one table":                    {"", shared + ambient + sidecar, "nat:ambient nat:sidecar"},
		"the node's own chain":                 {"", "-N ISTIO_POSTRT\n", ""},
	} {
		for _, program := range []string{"iptables-nft-restore", "iptables-legacy-restore"} {
			pod := testnet.Empty(t)
			if _, err := pod.Run("*mangle\n"+tc.mangle+"COMMIT\n*nat\n"+tc.nat+"COMMIT\n", testenv.Program(t, program)); err != nil {
				t.Fatal(err)
			}
			var got []string
			err := pod.Do(func() error {
				tables, err := Scan()
				for _, table := range tables {
					got = append(got, string(table.Name)+":"+table.Policy.Name)
				}
				return err
			})
			slices.Sort(got)
			if err != nil || strings.Join(got, " ") != tc.want {
				t.Errorf("%s, by %s: got %v, %v; want %s", name, program, got, err, tc.want)
			}
		}
	}
}

func TestLookingCreatesNoLegacyTable(t *testing.T) {
	pod := testnet.Empty(t)
	err := pod.Do(func() error {
		_, err := Scan()
		return err
	})
	if names, _ := pod.Run("", "cat", "/proc/self/net/ip_tables_names"); err != nil || names != "" {
		t.Errorf("got %q, %v", names, err)
	}
}
