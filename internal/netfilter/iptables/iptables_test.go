package iptables

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// A number would name another rule if other software added one after the listing.
func TestOurOwnJumpsAreDeletedByTheirText(t *testing.T) {
	byNumber := regexp.MustCompile(`(?m)^-D \S+ \d+$`)
	for name, rules := range testnet.Scenarios(t) {
		for _, b := range []Driver{{Backend: netfilter.IptablesNFT, Policy: netfilter.Sidecar}, {Backend: netfilter.IptablesLegacy, Policy: netfilter.Sidecar}} {
			testenv.Program(t, string(b.Backend))
			var live capture.Ruleset
			err := testnet.Empty(t).Do(func() (err error) {
				if err = b.Create(t.Context(), rules); err == nil {
					live, err = b.Read(t.Context())
				}
				return err
			})
			if err != nil || len(live) == 0 {
				t.Fatalf("%s on %s: got %v, %v", name, b.Backend, live, err)
			}
			for _, table := range live {
				if script := replaceScript(b.Policy, table, capture.Table{TableID: table.TableID}); byNumber.Match(script) {
					t.Errorf("%s on %s:\n%s", name, b.Backend, script)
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
		// A mask of no bits, two masks in one set, and a mark that flips bits outside its mask.
		"-A OUTPUT -m mark --mark 0x0/0x0 -j ISTIO_OUTPUT":                             {},
		"-A OUTPUT -m mark ! --mark 0x1/0xf -m mark ! --mark 0x2/0xff -j ISTIO_OUTPUT": {},
		"-A OUTPUT -j CONNMARK --set-xmark 0x1111/0xfff":                               {Live: capture.Live{Foreign: true}},
		"-A OUTPUT -j CONNMARK --set-xmark 0x0/0x0":                                    {Live: capture.Live{Foreign: true}},
	} {
		got := parseRule(netfilter.Sidecar, capture.IPv4, capture.Output, line)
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
		for line := range strings.Lines(string(Save(netfilter.Sidecar, rules))) {
			if _, rule, ok := strings.Cut(line, "-A ISTIO_OUTPUT "); ok {
				f.Add(strings.TrimSpace(rule))
			}
		}
	}
	f.Add("-m connmark ! --mark 0x539/0xfff -j CONNMARK --set-xmark 0x111/0xfff")
	f.Fuzz(func(t *testing.T, text string) {
		first := parseRule(netfilter.Sidecar, capture.IPv4, capture.Output, "-A OUTPUT "+text)
		if first.Action.Kind == capture.Unknown {
			return
		}
		line := "-A OUTPUT" + spec(netfilter.Sidecar, capture.IPv4, first)
		if second := parseRule(netfilter.Sidecar, capture.IPv4, capture.Output, line); strings.ContainsAny(line, "\n\"") || "-A OUTPUT"+spec(netfilter.Sidecar, capture.IPv4, second) != line {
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

// On a host with SELinux, iptables may use only the pipes that it inherits.
func TestAProgramIsGivenPipes(t *testing.T) {
	if err := run(t.Context(), []string{testenv.Program(t, "sh"), "-c", "test -p /dev/stdin && test -p /dev/stdout && test -p /dev/stderr"}, nil, []byte("rule\n")); err != nil {
		t.Error(err)
	}
}

func run(ctx context.Context, argv, env []string, input []byte) error {
	p, err := start(ctx, argv, env, input)
	if err != nil {
		return err
	}
	return p.wait(ctx)
}
