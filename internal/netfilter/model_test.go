package netfilter_test

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/iptables"
	"github.com/mesh-capture/istio-cni/internal/netfilter/nftables"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// A field that one backend, the comparison or the tracer does not know makes different tables look
// equal, and so lets traffic past the proxy. These tests fail until a new field works everywhere.

var families = []capture.Family{capture.IPv4, capture.IPv6}

func TestEveryPartOfTheModelHasACase(t *testing.T) {
	cases := modelCases(capture.IPv4)
	for _, part := range []string{"Match", "Action"} {
		partType, _ := reflect.TypeFor[capture.Rule]().FieldByName(part)
		for field := range partType.Type.Fields() {
			name := part + "." + field.Name
			tc, found := cases[name]
			if !found {
				t.Errorf("modelCases has no case %s", name)
				continue
			}
			changed := tc.rule
			tc.change(&changed)
			fieldOf(&changed, name).Set(fieldOf(&tc.rule, name))
			if fieldOf(&tc.rule, name).IsZero() || !reflect.DeepEqual(changed, tc.rule) {
				t.Errorf("case %s must use that field, and change nothing else", name)
			}
		}
	}
	for kind, constant := range testenv.Constants(t, "pkg/capture", "ActionKind") {
		if name := constant.Names[0].Name; cases[name].rule.Action.Kind != capture.ActionKind(kind) {
			t.Errorf("modelCases has no case %s with that kind of action", name)
		}
	}
}

// fieldOf returns a field such as Match.Dest. It is not valid for any other case's name.
func fieldOf(r *capture.Rule, name string) reflect.Value {
	part, field, found := strings.Cut(name, ".")
	if !found {
		return reflect.Value{}
	}
	return reflect.ValueOf(r).Elem().FieldByName(part).FieldByName(field)
}

// variants returns the rules that must all differ from the case's own: with its change, and with its condition negated.
func (tc modelCase) variants(name string) map[string][]capture.Rule {
	if tc.change == nil {
		return map[string][]capture.Rule{"without the rule": nil}
	}
	changed := tc.rule
	tc.change(&changed)
	variants := map[string][]capture.Rule{"changed": {changed}}
	negated := tc.rule
	if field := fieldOf(&negated, strings.TrimSuffix(name, "Mask")); field.Kind() == reflect.Struct {
		field.FieldByName("Not").SetBool(true)
		variants["negated"] = []capture.Rule{negated}
	}
	return variants
}

// firstChain is a chain that only the policy has, so that detection knows whose the table is.
var firstChain = map[*netfilter.Policy]capture.ChainName{netfilter.Sidecar: "ISTIO_INBOUND", netfilter.Ambient: netfilter.AmbientPrerouting}

// ruleset hooks the rules into the case's table.
func (tc modelCase) ruleset(policy *netfilter.Policy, family capture.Family, rules ...capture.Rule) capture.Ruleset {
	table := func(name capture.TableName, rules []capture.Rule, more ...capture.Chain) capture.Table {
		hook := capture.Chain{Name: capture.Output, Rules: []capture.Rule{{Action: capture.Action{Kind: capture.Jump, Chain: firstChain[policy]}}}}
		if tc.packet.Inbound {
			hook.Name = capture.Prerouting
		}
		return capture.Table{
			TableID: capture.TableID{Family: family, Name: name},
			Chains:  append([]capture.Chain{hook, {Name: firstChain[policy], Rules: rules}}, more...),
		}
	}
	if tc.table == capture.NAT {
		return capture.Ruleset{table(capture.NAT, rules)}
	}
	if tc.witness.Action.Kind != capture.Unknown {
		rules = append(slices.Clip(rules), tc.witness)
	}
	inner := capture.Chain{Name: innerChain, Rules: []capture.Rule{{Action: capture.Action{Kind: capture.Drop}}}}
	// The tracer takes a family with no nat table to be uncaptured.
	return capture.Ruleset{table(tc.table, rules, inner), table(capture.NAT, nil)}
}

// effect is what a trace says of a packet. A zone changes no verdict, and shows only in the path.
func effect(trace capture.Trace) string {
	text := trace.Verdict.String()
	for _, step := range trace.Path {
		if zone := step.Rule.Action.Zone; zone != 0 {
			text += fmt.Sprint(" in zone ", zone)
		}
	}
	return text
}

func TestEveryPartOfTheModelChangesTheComparisonAndTheTrace(t *testing.T) {
	for _, family := range families {
		for name, tc := range modelCases(family) {
			for how, rules := range tc.variants(name) {
				t.Run(fmt.Sprint(family, "/", name, "/", how), func(t *testing.T) {
					own, other := tc.ruleset(netfilter.Sidecar, family, tc.rule), tc.ruleset(netfilter.Sidecar, family, rules...)
					if a, b := effect(own.Trace(tc.packet)), effect(other.Trace(tc.packet)); a == b {
						t.Errorf("the packet is %s either way", a)
					}
					if len(capture.Compare(own, other)) == 0 || len(capture.Compare(other, own)) == 0 {
						t.Error("the tables compare as equal")
					}
					// The comparison must find the difference by itself, with no witness to point it out. Only
					// a Return that ends its chain really does nothing.
					bare := tc
					bare.witness = capture.Rule{}
					alone, otherAlone := bare.ruleset(netfilter.Sidecar, family, tc.rule), bare.ruleset(netfilter.Sidecar, family, rules...)
					if name != "Return" && len(capture.Compare(alone, otherAlone)) == 0 {
						t.Error("without the witness, the tables compare as equal")
					}
				})
			}
		}
	}
}

type driver interface {
	Create(context.Context, capture.Ruleset) error
	Read(context.Context) (capture.Ruleset, error)
}

// writer is one way to get rules into the kernel.
type writer struct {
	driver driver
	// loader is the command that loads Text's output. Without one, the driver writes the rules.
	loader []string
}

func writers(t *testing.T, policy *netfilter.Policy) map[string]writer {
	testenv.Program(t, "iptables-legacy")
	return map[string]writer{
		"iptables-nft":     {driver: iptables.Driver{Backend: netfilter.IptablesNFT, Policy: policy}},
		"iptables-legacy":  {driver: iptables.Driver{Backend: netfilter.IptablesLegacy, Policy: policy}},
		"nftables":         {driver: nftables.Driver{Policy: policy}},
		"nftables as text": {driver: nftables.Driver{Policy: policy}, loader: []string{testenv.Program(t, "nft"), "-f", "-"}},
	}
}

// roundTrip writes a rule in a new namespace, and checks what is read back.
func (w writer) roundTrip(t *testing.T, tc modelCase, policy *netfilter.Policy, family capture.Family, rule capture.Rule, unlike []capture.Rule) {
	pod, rules := testnet.Empty(t), tc.ruleset(policy, family, rule)
	var err error
	if w.loader != nil {
		_, err = pod.Run(string(nftables.Text(policy, rules)), w.loader...)
	} else {
		err = pod.Do(func() error { return w.driver.Create(t.Context(), rules) })
	}
	var live capture.Ruleset
	if err == nil {
		err = pod.Do(func() (err error) {
			live, err = w.driver.Read(t.Context())
			return err
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	chain, _ := live.Table(rules[0].TableID).Chain(firstChain[policy])
	if len(chain.Rules) == 0 || !reflect.DeepEqual(chain.Rules[0].Match, rule.Match) || chain.Rules[0].Action != rule.Action {
		t.Errorf("wrote %+v\nread %+v", rule, chain.Rules)
	}
	if diffs := capture.Compare(live, rules); len(diffs) > 0 {
		t.Errorf("the live rules differ: %v", diffs)
	}
	if len(capture.Compare(live, tc.ruleset(policy, family, unlike...))) == 0 {
		t.Errorf("the live rules also pass for %+v", unlike)
	}
}

func TestEveryPartOfTheModelSurvivesARoundTrip(t *testing.T) {
	for _, policy := range netfilter.Policies {
		for backend, w := range writers(t, policy) {
			for _, family := range families {
				t.Run(fmt.Sprint(policy, "/", backend, "/", family), func(t *testing.T) {
					t.Parallel()
					for name, tc := range modelCases(family) {
						t.Run(name, func(t *testing.T) {
							variants := tc.variants(name)
							w.roundTrip(t, tc, policy, family, tc.rule, variants["changed"])
							if negated := variants["negated"]; negated != nil {
								w.roundTrip(t, tc, policy, family, negated[0], []capture.Rule{tc.rule})
							}
						})
					}
				})
			}
		}
	}
}
