package iptables

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestSaveLoadsAsItIs(t *testing.T) {
	for name, rules := range testnet.Scenarios(t) {
		t.Run(name, func(t *testing.T) {
			text := Save(rules)
			testenv.Golden(t, "testdata/"+name+".rules", text)
			for _, flavor := range []Flavor{NFT, Legacy} {
				pod := testnet.Empty(t)
				for program, family := range map[string]capture.Family{"iptables": capture.IPv4, "ip6tables": capture.IPv6} {
					if len(rules.Table(capture.TableID{Family: family, Name: capture.NAT}).Chains) == 0 {
						continue
					}
					if _, err := pod.Run(string(text), testenv.Program(t, program+"-"+string(flavor)+"-restore")); err != nil {
						t.Fatal(err)
					}
				}
				if err := pod.Do(func() error { return Backend{flavor}.Check(t.Context(), rules) }); err != nil {
					t.Errorf("%s: %v", flavor, err)
				}
			}
		})
	}
}

func TestCreateRefusesToDoubleTheJumps(t *testing.T) {
	rules := testnet.Scenarios(t)["default"]
	for _, b := range []Backend{{NFT}, {Legacy}} {
		testenv.Program(t, "iptables-"+string(b.Flavor))
		err := testnet.Empty(t).Do(func() error {
			if err := b.Create(t.Context(), rules); err != nil {
				return err
			}
			if b.Create(t.Context(), rules) == nil {
				return errors.New("a second Create succeeded")
			}
			live, err := b.Read(t.Context())
			if output, _ := live.Table(rules[0].TableID).Chain(capture.Output); len(output.Rules) != 1 {
				t.Errorf("OUTPUT holds %v", output.Rules)
			}
			return err
		})
		if err != nil {
			t.Errorf("%s: %v", b.Flavor, err)
		}
	}
}

// The file has another layout than ours, with a rule for each port and rules in the built-in chains,
// as pods that Istio programmed have.
func TestAnotherLayoutOfTheSamePolicyIsLeftAlone(t *testing.T) {
	text, err := os.ReadFile("testdata/other-layout.rules")
	if err != nil {
		t.Fatal(err)
	}
	pod, b := testnet.Empty(t), Backend{NFT}
	if _, err := pod.Run(string(text), testenv.Program(t, "iptables-nft-restore")); err != nil {
		t.Fatal(err)
	}
	c := capture.DefaultConfig()
	c.InboundPorts.All, c.OutboundRanges.All = true, true
	apply := func(excludedPorts string) (changed bool, err error) {
		err = errors.Join(c.Set(capture.ExcludeInterfaces, "net1"), c.Set(capture.ExcludeInboundPorts, excludedPorts), pod.Do(func() (err error) {
			changed, err = b.Apply(t.Context(), capture.Rules(c, capture.IPv4))
			return err
		}))
		return changed, err
	}
	if changed, err := apply("15020-15021"); changed || err != nil {
		t.Errorf("the same policy gave %v, %v", changed, err)
	}
	var mismatch *capture.Mismatch
	if _, err := apply("15020-15022"); !errors.As(err, &mismatch) {
		t.Errorf("another policy gave %v", err)
	}
}

func TestAmbientRulesAreLeftWhole(t *testing.T) {
	for _, b := range []Backend{{NFT}, {Legacy}} {
		f := testnet.NewFixture(t, capture.IPv4)
		f.EnrolAsIstio(b.driver().Backend)
		err := f.Pod.Do(func() error {
			_, err := b.Remove(t.Context())
			return err
		})
		if err == nil || !strings.Contains(err.Error(), "ambient") {
			t.Errorf("%s: Remove gave %v", b.Flavor, err)
		}
		f.WantCaptured(true)
	}
}

func TestRemoveTakesEveryJumpAndNothingElse(t *testing.T) {
	const others = "-A OUTPUT -d 192.0.2.1/32 -j RETURN\n"
	for name, jumps := range map[string]string{
		"spelt as we never do": others + "-A OUTPUT -p tcp -m multiport --dports 80 -j ISTIO_OUTPUT\n" +
			"-A OUTPUT -m mark --mark 1 -m owner --uid-owner 1 -j ISTIO_OUTPUT\n",
		"twice, around one that we cannot read": "-A OUTPUT -j ISTIO_OUTPUT\n-A OUTPUT -m owner --uid-owner 1-9 -j ISTIO_OUTPUT\n" +
			others + "-A OUTPUT -j ISTIO_OUTPUT\n",
	} {
		for _, b := range []Backend{{NFT}, {Legacy}} {
			t.Run(name+"/"+string(b.Flavor), func(t *testing.T) {
				pod, program := testnet.Empty(t), "iptables-"+string(b.Flavor)
				if _, err := pod.Run("*nat\n-N ISTIO_OUTPUT\n"+jumps+"COMMIT\n", testenv.Program(t, program+"-restore")); err != nil {
					t.Fatal(err)
				}
				if err := pod.Do(func() error { _, err := b.Remove(t.Context()); return err }); err != nil {
					t.Fatal(err)
				}
				left, err := pod.Run("", testenv.Program(t, program), "-t", "nat", "-S", "OUTPUT")
				if want := "-P OUTPUT ACCEPT\n" + others; err != nil || left != want {
					t.Errorf("got %q, %v; want %q", left, err, want)
				}
			})
		}
	}
}

func TestAProgramThatSucceedsAndWritesNothingIsAnError(t *testing.T) {
	rules, programs := testnet.Scenarios(t)["default"], t.TempDir()
	if err := os.Symlink(testenv.Program(t, "true"), programs+"/iptables-nft-restore"); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", programs)
	b := Backend{NFT}
	for name, write := range map[string]func() error{
		"Create":    func() error { return b.Create(t.Context(), rules) },
		"Apply":     func() error { _, err := b.Apply(t.Context(), rules); return err },
		"Reconcile": func() error { _, err := b.Reconcile(t.Context(), rules); return err },
	} {
		if err := testnet.Empty(t).Do(write); !errors.Is(err, detect.ErrNotSeen) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
