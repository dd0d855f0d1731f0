package dataplane

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
)

// hostThatLogs makes PATH hold only these real programs, and returns a function that lists their runs.
func hostThatLogs(t *testing.T, names ...string) (runs func() []string) {
	log, scripts := filepath.Join(t.TempDir(), "runs"), map[string]string{}
	for _, name := range names {
		scripts[name] = fmt.Sprintf(`echo %s >>%s; exec %s "$@"`, name, log, testenv.Program(t, name))
	}
	hostWith(t, scripts)
	return func() []string {
		text, _ := os.ReadFile(log) // it is missing until the first run
		return slices.Sorted(strings.FieldsSeq(string(text)))
	}
}

func TestRulesAreReadWithOneProcessForEachFamily(t *testing.T) {
	for _, flavor := range []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy} {
		t.Run(string(flavor), func(t *testing.T) {
			p := open(t, testnet.NewFixture(t, v4, v6), flavor)
			p.applyState(enrolled(), Complete, true)
			p.WantCaptured(true) // so that the counters are not all zero
			ipv4, ipv6 := string(flavor), strings.Replace(string(flavor), "iptables", "ip6tables", 1)
			read := func(names ...string) (listed, started []string) {
				t.Run(names[0], func(t *testing.T) {
					runs := hostThatLogs(t, names...)
					held, err := p.netns.Read(t.Context())
					if err != nil || len(held) != 1 {
						t.Fatalf("got %v, %v", held, err)
					}
					for _, table := range held[0].Rules {
						for _, chain := range table.Chains {
							for _, r := range chain.Rules {
								listed = append(listed, fmt.Sprint(table.TableID, r.Live.Text, r.Action.Kind, r.Live.Packets > 0))
							}
						}
					}
					started = runs()
				})
				return listed, started
			}
			saved, started := read(ipv4+"-save", ipv6+"-save", ipv4, ipv6)
			if want := []string{ipv6 + "-save", ipv4 + "-save"}; !slices.Equal(started, want) {
				t.Errorf("it started %q, want %q", started, want)
			}
			listed, _ := read(ipv4, ipv6)
			if diff := cmp.Diff(listed, saved); diff != "" || len(saved) == 0 {
				t.Errorf("iptables-save gave %d rules, and they differ from those listed by chain:\n%s", len(saved), diff)
			}
		})
	}
}

// The nft flavour's programs share one generation count, so each makes the other repeat its commits.
func TestFamiliesThatAreWrittenAtOnceAreBothWhole(t *testing.T) {
	for _, flavor := range []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy} {
		t.Run(string(flavor), func(t *testing.T) {
			t.Parallel()
			for range 10 {
				netns, err := Open(testnet.Empty(t).Path)
				if err != nil {
					t.Fatal(err)
				}
				defer netns.Close()
				got, err := netns.Apply(t.Context(), enrolled(), Options{Backends: only(flavor), FamiliesAtOnce: true})
				if err == nil {
					_, err = netns.Check(t.Context(), enrolled())
				}
				if err != nil || got.WithoutIPv6 != nil {
					t.Fatalf("got %+v, %v", got, err)
				}
			}
		})
	}
}

func TestAFamilyThatFailsBesideTheOtherLeavesNothing(t *testing.T) {
	for broken, other := range map[string]string{"ip6tables-nft": "iptables-nft", "iptables-nft": "ip6tables-nft"} {
		t.Run(broken, func(t *testing.T) {
			p := open(t, testnet.NewFixture(t, v4, v6), netfilter.IptablesNFT)
			before := p.dump()
			t.Run("apply", func(t *testing.T) {
				hostWith(t, map[string]string{broken + "-restore": "echo no such module; exit 2", other + "-restore": "xtables-nft-multi"})
				_, err := p.netns.Apply(t.Context(), enrolled(), Options{Backends: only(p.backend), FamiliesAtOnce: true})
				if err == nil || !strings.Contains(err.Error(), broken+"-restore: exit status 2: no such module") {
					t.Errorf("got %v", err)
				}
			})
			if after := p.dump(); after != before {
				t.Errorf("it left:\n%s", after)
			}
		})
	}
}
