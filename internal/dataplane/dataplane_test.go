package dataplane

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const v4, v6 = capture.IPv4, capture.IPv6

type settings = testnet.Settings

// everything uses all three tables, both families and the routes.
var everything = settings{capture.InterceptionMode: "TPROXY", capture.DNSCapture: "*", capture.DropInvalid: "true",
	capture.ExcludeInterfaces: "net1", capture.ExcludeOutboundPorts: "3306,1,3,5,7,9", capture.TProxyMark: "77", capture.TProxyTable: "300"}

var mesh = testnet.Mesh

// pod is a fixture and the backend under test.
type pod struct {
	*testnet.Fixture
	netns   *Namespace
	backend netfilter.Backend
	t       *testing.T
}

func open(t *testing.T, f *testnet.Fixture, backend netfilter.Backend) pod {
	t.Helper()
	testenv.Program(t, "iptables-legacy")
	netns, err := Open(f.Pod.Path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { netns.Close() })
	return pod{f, netns, backend, t}
}

var backends = []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy, netfilter.Nftables}

func only(backend netfilter.Backend) []netfilter.Backend { return []netfilter.Backend{backend} }

func onEachBackend(t *testing.T, test func(*testing.T, pod)) {
	for _, backend := range backends {
		t.Run(string(backend), func(t *testing.T) {
			test(t, open(t, testnet.NewFixture(t, v4, v6), backend))
		})
	}
}

func (p pod) apply(c capture.Config, existing Existing, wantChange bool) {
	p.t.Helper()
	result, err := p.netns.Apply(p.t.Context(), Sidecar{Config: c}, Options{Backends: only(p.backend), Existing: existing})
	if err != nil || result.Backend != p.backend || result.Changed != wantChange {
		p.t.Fatalf("got %+v, %v; want changed=%v on %s", result, err, wantChange, p.backend)
	}
	if _, err := p.netns.Check(p.t.Context(), Sidecar{Config: c}); err != nil {
		p.t.Fatalf("check after apply: %v", err)
	}
}

// edit runs the command for the backend under test.
func (p pod) edit(iptables, nft string) {
	p.t.Helper()
	if p.backend == netfilter.Nftables {
		p.Run(nft, "nft", "-f", "-")
	} else {
		p.Run("", string(p.backend), strings.Fields(iptables)...)
	}
}

// dump is every rule, route and address, by the system's own tools.
func (p pod) dump() string {
	var lines []string
	for _, command := range []string{"iptables-nft-save", "ip6tables-nft-save", "iptables-legacy-save", "ip6tables-legacy-save", "nft -s list ruleset",
		"ip -4 rule", "ip -6 rule", "ip -4 route show table all dev lo", "ip -6 route show table all dev lo", "ip -o addr show lo"} {
		argv := strings.Fields(command)
		for line := range strings.Lines(p.Run("", argv[0], argv[1:]...)) {
			if !strings.HasPrefix(line, "#") {
				line, _, _ = strings.Cut(line, " [") // a policy's counters
				lines = append(lines, strings.TrimSpace(line))
			}
		}
	}
	return strings.Join(lines, "\n")
}

func (p pod) wantCapturedFlag(c capture.Config, want bool) {
	p.t.Helper()
	if backend, got, err := p.netns.Captured(Sidecar{Config: c}); err != nil || got != want || want && backend != p.backend {
		p.t.Errorf("Captured is %q, %v, %v; want %v", backend, got, err, want)
	}
}

func TestASecondRunChangesNothing(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		c := mesh(t, everything)
		p.WantCaptured(false)
		p.wantCapturedFlag(c, false)
		p.apply(c, Complete, true)
		p.WantCaptured(true)
		p.wantCapturedFlag(c, true)
		before := p.dump()
		for _, existing := range []Existing{Complete, Keep, ReplaceIfDifferent, Replace} {
			p.apply(c, existing, false)
		}
		for _, other := range append(slices.Clone(backends), netfilter.Auto) {
			if result, err := p.netns.Apply(t.Context(), Sidecar{Config: c}, Options{Backends: only(other)}); err != nil || !reflect.DeepEqual(result, Result{Backend: p.backend}) {
				t.Errorf("asking for %s gave %+v, %v", other, result, err)
			}
		}
		if after := p.dump(); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
	})
}

func TestRulesThatDifferAreLeftUnlessReplaced(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		p.apply(mesh(t, nil), Complete, true)
		before, other := p.dump(), mesh(t, everything)
		var mismatch *capture.Mismatch
		if _, err := p.netns.Apply(t.Context(), Sidecar{Config: other}, Options{}); !errors.As(err, &mismatch) {
			t.Errorf("got %v, want a mismatch", err)
		}
		if result, err := p.netns.Apply(t.Context(), Sidecar{Config: mesh(t, settings{capture.ExcludeOutboundPorts: "80"})}, Options{Existing: Keep}); err != nil || result.Changed {
			t.Errorf("Keep gave %+v, %v", result, err)
		}
		if after := p.dump(); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}

		p.apply(other, Replace, true)
		if got := p.Send(p.Out(v6, 3306)); got.Server != "peer" {
			t.Errorf("an excluded port reached %+v", got)
		}
		p.apply(mesh(t, nil), ReplaceIfDifferent, true)
		p.WantCaptured(true)
		if after := p.dump(); strings.Contains(after, "fwmark") || strings.Contains(after, "table 300") || strings.Contains(strings.ToUpper(after), "TPROXY") {
			t.Errorf("TPROXY's rules or routes are left:\n%s", after)
		}
	})
}

func TestAnInterruptedRunIsCompleted(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		c := mesh(t, everything)
		if err := p.netns.Do(func() error {
			return driverFor(p.backend, netfilter.Sidecar).Create(t.Context(), capture.Rules(c, v4, v6)[:4])
		}); err != nil {
			t.Fatal(err)
		}
		p.wantCapturedFlag(c, false)
		p.apply(c, Complete, true)
		p.WantCaptured(true)
	})
}

func TestFlushedRulesAreNotCaptureAndAreRestored(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		c := mesh(t, nil)
		p.apply(c, Keep, true)
		p.edit("-t nat -F", "flush table ip istio-proxy-nat")
		p.wantCapturedFlag(c, false)
		p.apply(c, Keep, true)
		p.WantCaptured(true)
	})
}

func TestCheckSeesTampering(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		c := mesh(t, everything)
		tamper := func(name string, edit func()) {
			p.apply(c, Replace, true)
			edit()
			if _, err := p.netns.Check(t.Context(), Sidecar{Config: c}); err == nil {
				t.Fatalf("Check missed %s", name)
			}
		}
		if _, err := p.netns.Check(t.Context(), Sidecar{Config: c}); !errors.Is(err, ErrNoRules) {
			t.Errorf("an empty namespace gave %v", err)
		}
		tamper("an added rule", func() {
			p.edit("-t nat -I ISTIO_OUTPUT -p tcp --dport 443 -j RETURN", "insert rule ip istio-proxy-nat ISTIO_OUTPUT tcp dport 443 return")
		})
		tamper("a rule of an unknown kind", func() {
			p.edit("-t nat -I ISTIO_OUTPUT -m limit -j RETURN", "insert rule ip istio-proxy-nat ISTIO_OUTPUT limit rate 3/hour return")
		})
		tamper("a lost jump", func() { p.edit("-t mangle -F PREROUTING", "flush chain ip istio-proxy-mangle PREROUTING") })
		tamper("an emptied chain", func() { p.edit("-t raw -F ISTIO_INBOUND", "flush chain ip istio-proxy-raw ISTIO_INBOUND") })
		tamper("a longer list", func() {
			p.edit("-t nat -I ISTIO_OUTPUT -p tcp -m multiport --dports 1,2 -j RETURN", "add element ip6 istio-proxy-nat ports1 { 443 }")
		})
		tamper("a table out of use", func() {
			p.edit("-t nat -R OUTPUT 1 -m limit -j ISTIO_OUTPUT", "add table ip istio-proxy-nat { flags dormant; }")
		})
		tamper("a lost policy rule", func() { p.Run("", "ip", "-6", "rule", "del", "fwmark", "77") })
		tamper("a lost route", func() { p.Run("", "ip", "route", "flush", "table", "300") })
		p.apply(c, Replace, true)
		p.WantCaptured(true)
	})
}

func TestRemoveNeedsNoSettingsAndLeavesOthersAlone(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		for _, tool := range []string{"iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"} {
			for _, table := range []string{"raw", "mangle", "nat"} {
				p.Run("*"+table+"\n:ISTIO_MINE - [0:0]\n-A PREROUTING -i x0 -j RETURN\n-A OUTPUT -o x0 -j ISTIO_MINE\nCOMMIT\n", tool+"-restore")
			}
		}
		p.Run("table inet firewall { chain output { type filter hook output priority 0; counter; }; }", "nft", "-f", "-")
		p.Run("rule add fwmark 5 lookup 50\nroute add local default dev lo table 50", "ip", "-batch", "-")
		before := p.dump()

		p.apply(mesh(t, nil), Complete, true)
		p.apply(mesh(t, everything), Replace, true)
		for _, wantChange := range []bool{true, false} {
			if changed, err := p.netns.Remove(t.Context(), Sidecar{Config: capture.DefaultConfig()}); err != nil || changed != wantChange {
				t.Errorf("Remove gave %v, %v", changed, err)
			}
		}
		if after := p.dump(); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
		p.WantCaptured(false)
	})
}

func TestReconcileLeavesNoUncapturedMoment(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		configs := []capture.Config{mesh(t, nil), mesh(t, everything)}
		p.apply(configs[0], Complete, true)
		var stop atomic.Bool
		var callers sync.WaitGroup
		for _, call := range []testnet.Call{p.In(v4, 80), p.Out(v4, 80), p.In(v6, 80)} {
			callers.Go(func() {
				answered := 0
				for n := 0; n < 20000 && !stop.Load(); n++ {
					// A connection that is half open when the mode changes may be reset, but may not get past.
					if answer, err := call.Send(); err == nil && answer.Server != testnet.Proxy {
						t.Errorf("a call to %v reached %s", call.To, answer.Server)
						return
					} else if err == nil {
						answered++
					}
				}
				if answered == 0 {
					t.Errorf("no call to %v was answered", call.To)
				}
			})
		}
		for i := range 6 {
			if _, err := p.netns.Apply(t.Context(), Sidecar{Config: configs[(i+1)%2]}, Options{Existing: Replace}); err != nil {
				t.Error(err)
			}
		}
		stop.Store(true)
		callers.Wait()
	})
}

func TestRacingWritersMakeOneRuleSet(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v4), netfilter.Auto), mesh(t, nil)
	var writers sync.WaitGroup
	var changes atomic.Int32
	for _, backend := range slices.Repeat(backends, 3) {
		writers.Go(func() {
			result, err := p.netns.Apply(t.Context(), Sidecar{Config: c}, Options{Backends: only(backend)})
			if err != nil {
				t.Error(err)
			} else if result.Changed {
				changes.Add(1)
			}
		})
	}
	writers.Wait()
	if held, err := p.netns.Read(t.Context()); err != nil || len(held) != 1 || changes.Load() != 1 {
		t.Errorf("%d writes left %d rule sets (%v)", changes.Load(), len(held), err)
	}
}

func TestListsAtTheLimit(t *testing.T) {
	var ports, ranges []string
	for i := range capture.MaxListItems - 2 {
		ports = append(ports, fmt.Sprint(20001+2*i))
		ranges = append(ranges, fmt.Sprintf("2001:db8:f:%x::/64", i))
	}
	c := mesh(t, settings{
		capture.ExcludeOutboundPorts:  strings.Join(append(ports, "9000-9010", "65535"), ","),
		capture.ExcludeOutboundRanges: strings.Join(append(ranges, testnet.Of(v6).Outside.String(), "ffff::/16"), ","),
	})
	onEachBackend(t, func(t *testing.T, p pod) {
		p.apply(c, Complete, true)
		p.WantCaptured(true)
		outside := p.Out(v6, 80)
		outside.To = netip.AddrPortFrom(testnet.Of(v6).External(), 80)
		for _, call := range []testnet.Call{p.Out(v4, 9005), outside} {
			if got := p.Send(call); got.Server != "peer" {
				t.Errorf("a call to %v reached %+v", call.To, got)
			}
		}
	})
}

func TestDNSAnswersComeFromTheServerThatWasAsked(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		p.apply(mesh(t, settings{capture.DNSCapture: "*"}), Complete, true)
		for _, family := range p.Families {
			query := p.Out(family, 53)
			query.UDP = true
			if got := p.Send(query); got.Port != 15053 || got.Original != query.To {
				t.Errorf("the application's query got %+v", got)
			}
			query.User, query.To = testnet.ProxyUser, netip.AddrPortFrom(testnet.Of(family).Peer, 53)
			if got := p.Send(query); got.Server != "peer" {
				t.Errorf("the proxy's query got %+v", got)
			}
		}
		flows := p.Run("", "cat", "/proc/net/nf_conntrack")
		if strings.Count(flows, "zone=1 ") != 2 || strings.Count(flows, "zone=2 ") != 2 || strings.Contains(flows, "UNREPLIED") {
			t.Errorf("want each family's two legs answered, in zones 1 and 2:\n%s", flows)
		}
	})
}

func TestOwnerGroupsAtTheLimit(t *testing.T) {
	var groups []string
	for gid := range 64 {
		groups = append(groups, fmt.Sprint(1000+gid))
	}
	onEachBackend(t, func(t *testing.T, p pod) {
		p.apply(mesh(t, settings{capture.OwnerGroups: strings.Join(groups, ",")}), Complete, true)
		for gid, want := range map[uint32]string{1063: testnet.Proxy, 1064: "peer"} {
			call := p.Out(v4, 80)
			call.User.GID = gid
			if got := p.Send(call); got.Server != want {
				t.Errorf("group %d reached %s, want %s", gid, got.Server, want)
			}
		}
	})
}

func TestAnIPv6PodThatGainsAnIPv4AddressStaysCaptured(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v6), netfilter.Nftables), mesh(t, settings{capture.DualStack: "false"})
	p.apply(c, Complete, true)
	p.Run("", "ip", "addr", "add", "192.0.2.193/26", "dev", "virt0")
	wanted := Sidecar{Config: c, KeepIPv6: true}
	_, checkErr := p.netns.Check(t.Context(), wanted)
	if result, err := p.netns.Apply(t.Context(), wanted, Options{Existing: Replace}); err != nil || checkErr != nil || result.Changed {
		t.Errorf("got %+v, %v, %v", result, err, checkErr)
	}
	p.WantCaptured(true)
}

func TestAnotherRouteTableIsADifference(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.Nftables)
	p.Run("", "nft", "add table ip istio-proxy-nat") // an empty table is no obstacle
	p.apply(mesh(t, settings{capture.InterceptionMode: "TPROXY"}), Complete, true)
	before, other := p.dump(), mesh(t, settings{capture.InterceptionMode: "TPROXY", capture.TProxyTable: "134"})
	if _, err := p.netns.Apply(t.Context(), Sidecar{Config: other}, Options{}); !errors.Is(err, ErrOtherRoutes) || p.dump() != before {
		t.Errorf("got %v, and:\n%s", err, p.dump())
	}
	p.apply(other, Replace, true)
	if rules := p.Run("", "ip", "rule"); strings.Contains(rules, "lookup 133") {
		t.Errorf("the old policy rule is left:\n%s", rules)
	}
}

const istioNftables = `table inet istio-proxy-nat {
	chain output { type nat hook output priority -100; jump istio-output; }
	chain istio-output { meta skuid 1337 return; meta l4proto tcp redirect to :15001; }
}`

func TestIstiosNftablesRulesCountAsCapture(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v4, v6), netfilter.IstioNftables), mesh(t, nil)
	p.Run(istioNftables, "nft", "-f", "-")
	p.Run("", "ip", "addr", "add", "::6/128", "dev", "lo")
	p.wantCapturedFlag(c, true)
	p.apply(c, Complete, false)
	p.apply(c, Keep, false)
	p.apply(c, ReplaceIfDifferent, false)
	p.backend = netfilter.Nftables
	p.apply(c, Replace, true)
	p.WantCaptured(true)
	if after := p.dump(); strings.Contains(after, "table inet") {
		t.Errorf("Istio's table is left:\n%s", after)
	}
}
