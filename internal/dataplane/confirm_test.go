package dataplane

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// silent is iptables-restore as it behaves when SELinux has replaced its input with /dev/null.
const silent = "exit 0"

// filtered is a script that runs a program on what a sed script leaves of its input.
func filtered(t *testing.T, sed, program string) string {
	return fmt.Sprintf(`%s '%s' | %s "$@"`, testenv.Program(t, "sed"), sed, testenv.Program(t, program))
}

// flavorWith is all the programs of one flavour, with these in place of its two that restore.
func flavorWith(flavor netfilter.Backend, restore4, restore6 string) map[string]string {
	name4 := string(flavor)
	name6 := strings.Replace(name4, "iptables", "ip6tables", 1)
	programs := map[string]string{name4: name4, name6: name6, name4 + "-restore": name4 + "-restore", name6 + "-restore": name6 + "-restore"}
	for name, script := range map[string]string{name4 + "-restore": restore4, name6 + "-restore": restore6} {
		if script != "" {
			programs[name] = script
		}
	}
	return programs
}

// applyOn is Apply on a host that has only these programs.
func (p pod) applyOn(programs map[string]string, c capture.Config, options Options) (result Result, err error) {
	p.t.Run("apply", func(t *testing.T) {
		hostWith(t, programs)
		result, err = p.netns.Apply(t.Context(), Sidecar{Config: c}, options)
	})
	return result, err
}

// wantOnlyItsOwnTables checks that no backend but the pod's has left anything that can be removed.
func (p pod) wantOnlyItsOwnTables() {
	p.t.Helper()
	var tables detect.Tables
	err := p.netns.Do(func() (err error) {
		tables, err = detect.Scan()
		return err
	})
	if err != nil || len(tables.On(p.backend)) != len(tables) {
		p.t.Errorf("want tables only on %s, got %+v, %v", p.backend, tables, err)
	}
	for line := range strings.Lines(p.Run("", "nft", "list", "tables")) {
		if p.backend != netfilter.IptablesNFT && !strings.Contains(line, netfilter.Sidecar.TablePrefix) {
			p.t.Errorf("iptables-nft left %s", line)
		}
	}
}

func TestAWriteThatTheKernelDoesNotShowIsUndoneAndPassedOver(t *testing.T) {
	for _, flavor := range netfilter.Iptables.Candidates() {
		restore := string(flavor) + "-restore"
		for name, tc := range map[string]struct {
			restore4, restore6, reason string
			readBack                   bool
		}{
			"nothing":       {restore4: silent, restore6: silent, reason: "IPv6 raw"},
			"only IPv4":     {restore6: silent, reason: "IPv6 raw"},
			"only IPv6":     {restore4: silent, reason: "IPv4 raw"},
			"no nat":        {restore4: filtered(t, `/^\*nat/,$d`, restore), reason: "IPv4 nat"},
			"only nat":      {restore4: filtered(t, `/^\*nat/,$!d;`, restore), reason: "IPv4 raw"},
			"no inbound":    {restore4: filtered(t, `/^-A PREROUTING -j ISTIO_PREROUTING/d`, restore), reason: "PREROUTING in the IPv4 mangle"},
			"repair's part": {restore4: silent, reason: "IPv4 raw", readBack: true},
		} {
			t.Run(string(flavor)+"/"+name, func(t *testing.T) {
				p := open(t, testnet.NewFixture(t, v4, v6), netfilter.Nftables)
				options := Options{Backends: []netfilter.Backend{flavor, netfilter.Nftables}, ReadBack: tc.readBack}
				got, err := p.applyOn(flavorWith(flavor, tc.restore4, tc.restore6), mesh(t, everything), options)
				if err != nil || got.Backend != p.backend || !errors.Is(got.PassedOver, detect.ErrNotSeen) || !strings.Contains(got.PassedOver.Error(), tc.reason) {
					t.Fatalf("got %+v, %v", got, err)
				}
				p.WantCaptured(true)
				p.wantOnlyItsOwnTables()
			})
		}
	}
}

func TestWithNoOtherBackendSuchAWriteIsRefused(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4, v6), netfilter.Nftables)
	programs := flavorWith(netfilter.IptablesNFT, silent, "")
	_, err := p.applyOn(programs, mesh(t, nil), Options{Backends: only(netfilter.IptablesNFT)})
	if !errors.Is(err, detect.ErrNotSeen) || !strings.Contains(err.Error(), "use the nftables backend") {
		t.Errorf("got %v", err)
	}
	p.WantCaptured(false)
	p.wantOnlyItsOwnTables()
	if _, err := p.applyOn(programs, mesh(t, nil), Options{Backends: only(netfilter.Nftables)}); err != nil {
		t.Errorf("after the remedy: %v", err)
	}
}

// The pod's validation may have passed on them, so its application may be running.
func TestRepairKeepsPartOfTheRulesThatNothingReplaces(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.IptablesNFT)
	programs := flavorWith(p.backend, filtered(t, `/^\*nat/,$!d;`, "iptables-nft-restore"), "")
	_, err := p.applyOn(programs, mesh(t, settings{capture.DNSCapture: "*"}), Options{Backends: only(p.backend), ReadBack: true})
	if !errors.Is(err, detect.ErrNotSeen) {
		t.Errorf("got %v", err)
	}
	p.WantCaptured(true)
}

func TestOldRulesDoNotPassForTheirReplacement(t *testing.T) {
	for _, flavor := range netfilter.Iptables.Candidates() {
		t.Run(string(flavor), func(t *testing.T) {
			p := open(t, testnet.NewFixture(t, v4), flavor)
			p.apply(mesh(t, settings{capture.ExcludeOutboundPorts: "8080"}), Complete, true)
			other := mesh(t, settings{capture.ExcludeOutboundPorts: "3306"})
			if _, err := p.applyOn(flavorWith(flavor, silent, ""), other, Options{Existing: ReplaceIfDifferent}); !errors.Is(err, detect.ErrNotSeen) {
				t.Errorf("replacing gave %v", err)
			}
			t.Run("remove", func(t *testing.T) {
				hostWith(t, flavorWith(flavor, silent, ""))
				if _, err := p.netns.Remove(t.Context(), Sidecar{Config: other}); !errors.Is(err, detect.ErrNotSeen) {
					t.Errorf("got %v", err)
				}
			})
			p.apply(other, ReplaceIfDifferent, true)
		})
	}
}

func TestIdleLeftoversDoNotTieAPodToASilentBackend(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.IptablesNFT)
	p.apply(mesh(t, nil), Complete, true)
	p.edit("-t nat -F", "")
	if got, err := p.applyOn(flavorWith(p.backend, silent, ""), mesh(t, nil), Options{}); err != nil || got.Backend != netfilter.Nftables {
		t.Errorf("got %+v, %v", got, err)
	}
	p.WantCaptured(true)
}

func TestADormantTableIsNotCapture(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v4), netfilter.Nftables), mesh(t, nil)
	p.apply(c, Complete, true)
	for _, want := range []Flows{IPv4Flows, 0} {
		p.wantCapturedFlag(c, want != 0)
		if flows, err := p.netns.LiveFlows(); err != nil || flows != want {
			t.Errorf("captured: %v, %v; want %v", flows, err, want)
		}
		p.edit("", "add table ip istio-proxy-nat { flags dormant; }")
	}
	p.WantCaptured(false)
}

func TestRulesInADormantTableDoNotPassForApplied(t *testing.T) {
	p, c := open(t, testnet.NewFixture(t, v4), netfilter.IptablesNFT), mesh(t, nil)
	p.apply(c, Complete, true)
	p.Run("", "nft", "add table ip nat { flags dormant; }")
	options := Options{Backends: []netfilter.Backend{netfilter.IptablesNFT, netfilter.Nftables}, Existing: ReplaceIfDifferent}
	if got, err := p.netns.Apply(t.Context(), Sidecar{Config: c}, options); err != nil || got.Backend != netfilter.Nftables {
		t.Errorf("got %+v, %v", got, err)
	}
	p.WantCaptured(true)
}

func TestUndoingSparesTablesThatAreNotOnlyOurs(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), netfilter.Nftables)
	p.Run("", "nft", "add table ip raw")
	// While it runs, other software puts a rule in a table that was not there before.
	restore := filtered(t, `/^\*nat/,$d`, "iptables-nft-restore") + "\n" + testenv.Program(t, "iptables-nft") + " -t mangle -A OUTPUT -d 203.0.113.9 -j ACCEPT"
	if got, err := p.applyOn(flavorWith(netfilter.IptablesNFT, restore, ""), mesh(t, everything), Options{}); err != nil || got.Backend != p.backend {
		t.Fatalf("got %+v, %v", got, err)
	}
	if after := p.Run("", "iptables-nft-save"); strings.Contains(after, "ISTIO") || !strings.Contains(after, "*raw") || !strings.Contains(after, "203.0.113.9") {
		t.Errorf("got:\n%s", after)
	}
}
