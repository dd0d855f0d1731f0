package iptables

import (
	"context"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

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

// A number would name another rule if other software added one after the listing.
func TestOurOwnJumpsAreDeletedByTheirText(t *testing.T) {
	byNumber := regexp.MustCompile(`(?m)^-D \S+ \d+$`)
	for name, rules := range testnet.Scenarios(t) {
		for _, b := range []Backend{{NFT}, {Legacy}} {
			testenv.Program(t, "iptables-"+string(b.Flavor))
			var live capture.Ruleset
			err := testnet.Empty(t).Do(func() (err error) {
				if err = b.Create(t.Context(), rules); err == nil {
					live, err = b.Read(t.Context())
				}
				return err
			})
			if err != nil || len(live) == 0 {
				t.Fatalf("%s on %s: got %v, %v", name, b.Flavor, live, err)
			}
			for _, table := range live {
				if script := replaceScript(table, capture.Table{TableID: table.TableID}); byNumber.Match(script) {
					t.Errorf("%s on %s:\n%s", name, b.Flavor, script)
				}
			}
		}
	}
}

func TestReadingOtherRules(t *testing.T) {
	for line, want := range map[string]capture.Rule{
		"-A OUTPUT -c 3 180 -j ISTIO_OUTPUT":                          {Action: capture.Action{Kind: capture.Jump, Chain: "ISTIO_OUTPUT"}, Live: capture.Live{Packets: 3, Bytes: 180}},
		"-A OUTPUT -j RETURN -c 1 60":                                 {Action: capture.Action{Kind: capture.Return}, Live: capture.Live{Packets: 1, Bytes: 60, Foreign: true}},
		`-A OUTPUT -m comment --comment "x -j ISTIO_OUTPUT" -j MINE`:  {Live: capture.Live{Foreign: true}},
		"-A OUTPUT -m owner --uid-owner 1-9 -j ISTIO_OUTPUT":          {},
		"-A OUTPUT -m tcp --dport 80 -j ISTIO_OUTPUT":                 {},
		"-A OUTPUT -m tcp --sport 80 -j ISTIO_OUTPUT":                 {},
		"-A OUTPUT -m owner --uid-owner 1,2 -j ISTIO_OUTPUT":          {},
		"-A OUTPUT -d 192.0.2.1/32,192.0.2.2/32 -j ISTIO_OUTPUT":      {},
		"-A OUTPUT -p tcp -j REDIRECT --to-ports 15001 --random":      {Live: capture.Live{Foreign: true}},
		"-A OUTPUT -m mark --mark 0x539/0xfff -j MARK --set-xmark 1/": {Live: capture.Live{Foreign: true}},
	} {
		got := parseRule(capture.IPv4, capture.Output, line)
		if strings.Contains(got.Live.Text, " -c ") {
			t.Errorf("%s: the text keeps its counters", line)
		}
		if got.Live.Text = ""; got.Action != want.Action || got.Live != want.Live {
			t.Errorf("%s: got %+v, %+v", line, got.Action, got.Live)
		}
	}
}

// FuzzParseRule checks that a line that is understood is written back as one that means the same.
func FuzzParseRule(f *testing.F) {
	for _, rules := range testnet.Scenarios(f) {
		for line := range strings.Lines(string(Save(rules))) {
			if _, rule, ok := strings.Cut(line, "-A ISTIO_OUTPUT "); ok {
				f.Add(strings.TrimSpace(rule))
			}
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		first := parseRule(capture.IPv4, capture.Output, "-A OUTPUT "+text)
		if first.Action.Kind == capture.Unknown {
			return
		}
		line := "-A OUTPUT" + spec(capture.IPv4, first)
		if second := parseRule(capture.IPv4, capture.Output, line); strings.ContainsAny(line, "\n\"") || "-A OUTPUT"+spec(capture.IPv4, second) != line {
			t.Errorf("%q is written as %q, which reads as %+v", text, line, second)
		}
	})
}

func TestWhichSourcesOfUsersMayHang(t *testing.T) {
	for conf, want := range map[string]bool{
		"passwd: files systemd\ngroup: files [SUCCESS=merge] systemd\nhosts: dns\n": false,
		"passwd: files # sss\r\n": false,
		"group:\tfiles sss\n":     true,
		"passwd: compat":          true,
	} {
		if got := mayAskTheNetwork(conf); got != want {
			t.Errorf("%q: got %v", conf, got)
		}
	}
}

func TestAProgramThatFailsOrHangsIsReported(t *testing.T) {
	sh := testenv.Program(t, "sh")
	err := run(t.Context(), []string{sh, "-c", "read line; echo bad $line >&2; exit 3"}, nil, []byte("rule\n"))
	if want := sh + ": exit status 3: bad rule"; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if err := run(ctx, []string{testenv.Program(t, "sleep"), "60"}, nil, nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the deadline", err)
	}
}
