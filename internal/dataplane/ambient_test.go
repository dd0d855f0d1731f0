package dataplane

import (
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// ztunnel's sockets have ztunnelMark, and the replies to them get replyMark. Only markBits count.
const ztunnelMark, replyMark, markBits = 0x539, 0x111, 0xfff

func is[T any](items ...T) capture.Set[T]    { return capture.Set[T]{Items: items} }
func isNot[T any](items ...T) capture.Set[T] { return capture.Set[T]{Items: items, Not: true} }

// ambientTables is ambient mode's rules for one family, as testnet's EnrolAsIstio spells them by hand.
func ambientTables(family capture.Family) capture.Ruleset {
	type match = capture.Match
	host := func(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }
	probe, notLocal := is(host(netip.MustParseAddr(testnet.ProbeSource[family]))), isNot(host(family.Localhost()))
	lo, _ := capture.ParseInterface("lo")
	ztunnel, notZtunnel, reply, dns := is[uint32](ztunnelMark), isNot[uint32](ztunnelMark), is[uint32](replyMark), is(capture.Port(53))
	const tcp, udp = capture.TCP, capture.UDP
	do := func(m match, a capture.Action) capture.Rule {
		if len(m.Mark.Items) > 0 {
			m.MarkMask = markBits
		}
		return capture.Rule{Match: m, Action: a}
	}
	accept, zone := capture.Action{Kind: capture.Accept}, capture.Action{Kind: capture.SetZone, Zone: 1}
	redirect := func(port uint16) capture.Action { return capture.Action{Kind: capture.Redirect, Port: port} }
	table := func(name capture.TableName, arriving []capture.Rule, leaving ...capture.Rule) capture.Table {
		jump := func(to capture.ChainName) []capture.Rule {
			return []capture.Rule{{Action: capture.Action{Kind: capture.Jump, Chain: to}}}
		}
		return capture.Table{TableID: capture.TableID{Family: family, Name: name}, Chains: []capture.Chain{
			{Name: capture.Prerouting, Rules: jump(netfilter.AmbientPrerouting)}, {Name: capture.Output, Rules: jump(netfilter.AmbientOutput)},
			{Name: netfilter.AmbientPrerouting, Rules: arriving}, {Name: netfilter.AmbientOutput, Rules: leaving},
		}}
	}
	return capture.Ruleset{
		table(capture.Raw,
			[]capture.Rule{do(match{Protocol: udp, SourcePort: dns, Mark: notZtunnel}, zone)},
			do(match{Protocol: udp, DestPort: dns, Mark: ztunnel}, zone)),
		table(capture.Mangle,
			[]capture.Rule{do(match{Mark: ztunnel}, capture.Action{Kind: capture.SetConnMark, Mark: replyMark, Mask: markBits})},
			do(match{ConnMark: reply, ConnMarkMask: markBits}, capture.Action{Kind: capture.RestoreMark})),
		table(capture.NAT,
			[]capture.Rule{
				do(match{Source: probe, Protocol: tcp}, accept),
				do(match{Dest: notLocal, Protocol: tcp, DestPort: isNot(capture.Port(15008)), Mark: notZtunnel}, redirect(15006)),
			},
			do(match{Dest: probe, Protocol: tcp}, accept),
			do(match{Out: isNot(lo), Protocol: udp, DestPort: dns, Mark: notZtunnel}, redirect(15053)),
			do(match{Dest: notLocal, Protocol: tcp, DestPort: dns, Mark: notZtunnel}, redirect(15053)),
			do(match{Protocol: tcp, Mark: reply}, accept),
			do(match{Dest: notLocal, Out: is(lo)}, accept),
			do(match{Dest: notLocal, Protocol: tcp, Mark: notZtunnel}, redirect(15001))),
	}
}

func ambient(families ...capture.Family) State {
	return State{
		Policy: netfilter.Ambient, Families: families,
		Rules: func() (rules capture.Ruleset) {
			for _, family := range families {
				rules = append(rules, ambientTables(family)...)
			}
			return rules
		},
		Hooks: []Hook{{capture.NAT, capture.Output}, {capture.NAT, capture.Prerouting}},
		Route: MarkRoute{Mark: replyMark, Mask: markBits, Table: 100, Priority: 32764}, NeedsRoute: true,
	}
}

func (p pod) applyState(want State, existing Existing, wantChange bool) {
	p.t.Helper()
	result, err := p.netns.Apply(p.t.Context(), want, Options{Backends: only(p.backend), Existing: existing, ReadBack: true})
	if err != nil || result.Backend != p.backend || result.Changed != wantChange {
		p.t.Fatalf("got %+v, %v; want changed=%v on %s\n%s", result, err, wantChange, p.backend, p.dump())
	}
}

// dialAsZtunnel calls from any address, with a mark that has other software's bits set too.
func (p pod) dialAsZtunnel(from netip.Addr, to netip.AddrPort) (answer testnet.Answer) {
	p.t.Helper()
	dialer := net.Dialer{Timeout: 10 * time.Second, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0)),
		Control: func(_, _ string, raw syscall.RawConn) (err error) {
			controlErr := raw.Control(func(fd uintptr) {
				err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, 0x40000|ztunnelMark),
					unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1))
			})
			return errors.Join(controlErr, err)
		}}
	err := p.Pod.Do(func() error {
		conn, err := dialer.Dial("tcp", to.String())
		if err != nil {
			return err
		}
		defer conn.Close()
		return json.NewDecoder(conn).Decode(&answer)
	})
	if err != nil {
		p.t.Fatalf("call %v from %v: %v", to, from, err)
	}
	return answer
}

func TestASecondPolicyIsWrittenCheckedAndRemoved(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		p.applyState(ambient(v4, v6), Complete, true)
		p.WantCaptured(true)
		for _, family := range p.Families {
			a := testnet.Of(family)
			if got := p.dialAsZtunnel(a.Pod, netip.AddrPortFrom(a.Service(), 80)); got.Server != "peer" {
				t.Errorf("ztunnel's outbound call reached %+v", got)
			}
			// The reply comes back only if the connection's mark is set, restored and routed.
			if got := p.dialAsZtunnel(a.Peer, netip.AddrPortFrom(a.Pod, 80)); got.Server != "app" || got.Client.Addr() != a.Peer {
				t.Errorf("ztunnel's call as the client reached %+v", got)
			}
		}
		if rules := p.Run("", "ip", "rule"); !strings.Contains(rules, "32764:\tfrom all fwmark 0x111/0xfff lookup 100") {
			t.Errorf("the policy rules are:\n%s", rules)
		}
		p.applyState(ambient(v4, v6), Complete, false)
		p.applyState(ambient(v4, v6), Replace, false)
		p.wantAmbientRemoved()
	})
}

func (p pod) wantAmbientRemoved() {
	p.t.Helper()
	if changed, err := p.netns.Remove(p.t.Context(), ambient()); err != nil || !changed {
		p.t.Fatalf("Remove gave %v, %v", changed, err)
	}
	if after := strings.ToLower(p.dump()); strings.Contains(after, "istio") || strings.Contains(after, "fwmark") || strings.Contains(after, "table 100") {
		p.t.Errorf("something is left:\n%s", after)
	}
	p.WantCaptured(false)
}

// On nftables both families are in one table, which must be rewritten without disturbing the other.
func TestAFamilyIsAddedAndTakenAway(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		wantPorts := func(ipv4, ipv6 uint16) {
			t.Helper()
			if got4, got6 := p.Send(p.Out(v4, 80)).Port, p.Send(p.Out(v6, 80)).Port; got4 != ipv4 || got6 != ipv6 {
				t.Errorf("calls reached ports %d and %d, want %d and %d", got4, got6, ipv4, ipv6)
			}
			if _, both, err := p.netns.Captured(ambient(v4, v6)); err != nil || both != (ipv4 == ipv6) {
				t.Errorf("Captured for both families is %v, %v", both, err)
			}
		}
		p.applyState(ambient(v4), Complete, true)
		p.applyState(ambient(v4), Replace, false)
		wantPorts(15001, 80)
		p.applyState(ambient(v4, v6), Complete, true)
		wantPorts(15001, 15001)
		p.applyState(ambient(v6), Replace, true)
		p.applyState(ambient(v6), Replace, false)
		wantPorts(80, 15001)
		p.edit("-t nat -F", "flush table inet istio-ambient-nat")
		p.wantAmbientRemoved()
	})
}

func TestIstiosAmbientRulesAreAdoptedAndRemovedWhole(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		p.EnrolAsIstio(p.backend)
		p.applyState(ambient(v4, v6), Replace, false)
		p.edit("-t nat -I ISTIO_OUTPUT -m mark --mark 0x39/0xff -j ACCEPT", "insert rule inet istio-ambient-nat istio-output meta mark & 0xff == 0x39 accept")
		if _, err := p.netns.Check(t.Context(), ambient(v4, v6)); !Differs(err) {
			t.Errorf("after an edit, Check gave %v", err)
		}
		p.applyState(ambient(v4, v6), Replace, true)
		p.WantCaptured(true)
		p.wantAmbientRemoved()
	})
}

func TestIdleLeftoversOfAnotherPolicyAreNoObstacle(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		p.edit("-t raw -N ISTIO_PRERT", "add table inet istio-ambient-nat { chain istio-output { }; }")
		c := mesh(t, nil)
		p.apply(c, Complete, true)
		p.WantCaptured(true)
		p.wantCapturedFlag(c, true)
		p.remove()
		p.WantCaptured(false)
	})
}

// After the main table's rule, the route for replies would never be reached.
func TestAPolicyRuleAtAnotherPriorityIsMissing(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.Nftables)
	p.applyState(ambient(v4), Complete, true)
	p.Run("rule del priority 32764\nrule add priority 32770 fwmark 0x111/0xfff lookup 100\n", "ip", "-batch", "-")
	if _, err := p.netns.Check(t.Context(), ambient(v4)); err == nil || !strings.Contains(err.Error(), "policy rule") {
		t.Errorf("Check gave %v", err)
	}
}

func TestNeitherPolicyPassesForTheOtherOrTouchesIt(t *testing.T) {
	sidecar := Sidecar{Config: mesh(t, nil)}
	for name, tc := range map[string]struct {
		setUp  func(pod)
		wanted Wanted
		found  *netfilter.Policy
	}{
		"ambient rules": {func(p pod) { p.EnrolAsIstio(p.backend) }, sidecar, netfilter.Ambient},
		"sidecar rules": {func(p pod) { p.apply(sidecar.Config, Complete, true) }, ambient(v4, v6), netfilter.Sidecar},
		"both": {func(p pod) {
			p.EnrolAsIstio(p.backend)
			p.edit("-t nat -N ISTIO_REDIRECT", "add table ip istio-proxy-nat { chain ISTIO_REDIRECT { }; }")
		}, sidecar, netfilter.Ambient},
	} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, func(t *testing.T, p pod) {
				tc.setUp(p)
				before := p.dump()
				wantRefusal := func(what string, err error) {
					if other, ok := errors.AsType[*netfilter.OtherPolicyError](err); !ok || other.Found != tc.found || other.Backend != p.backend {
						t.Errorf("%s gave %v", what, err)
					}
				}
				for _, existing := range []Existing{Complete, Keep, ReplaceIfDifferent, Replace} {
					_, err := p.netns.Apply(t.Context(), tc.wanted, Options{Existing: existing})
					wantRefusal("Apply", err)
				}
				_, err := p.netns.Check(t.Context(), tc.wanted)
				wantRefusal("Check", err)
				_, err = p.netns.Remove(t.Context(), tc.wanted)
				wantRefusal("Remove", err)
				_, captured, err := p.netns.Captured(tc.wanted)
				wantRefusal("Captured", err)
				if captured {
					t.Error("the pod counts as captured")
				}
				if after := p.dump(); after != before {
					t.Errorf("before:\n%s\nafter:\n%s", before, after)
				}
			})
		})
	}
}
