package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
	"github.com/mesh-capture/istio-cni/pkg/iptables"
	"github.com/mesh-capture/istio-cni/pkg/nftables"
)

// Inspection is a namespace's live rules. Its JSON is an interface for scripts.
type Inspection struct {
	// Backends have capture chains; the one in use is first.
	Backends []netfilter.Backend `json:"backends"`
	// Policies are those whose rules were found: sidecar or ambient.
	Policies []string   `json:"policies"`
	Rules    []LiveRule `json:"rules"`
	// Comparison is there when the pod was given.
	Comparison *Comparison `json:"comparison,omitempty"`
}

// LiveRule is a rule in the kernel. Counters in the nat table count connections.
type LiveRule struct {
	Backend netfilter.Backend `json:"backend"`
	Policy  string            `json:"policy"`
	Table   string            `json:"table"`
	Chain   string            `json:"chain"`
	Rule    string            `json:"rule"`
	Packets uint64            `json:"packets"`
	Bytes   uint64            `json:"bytes"`
	// Source is the pod's setting that calls for the rule.
	Source string `json:"source,omitempty"`
	// Foreign marks other software's rule in a shared chain.
	Foreign bool `json:"foreign,omitempty"`
}

// heading names the rule's table, and its policy unless that is the usual one.
func (r LiveRule) heading() string {
	if r.Policy == netfilter.Sidecar.Name {
		return r.Table
	}
	return r.Table + " (" + r.Policy + ")"
}

// Comparison is how the live rules differ from those that the pod should have.
type Comparison struct {
	Matches    bool     `json:"matches"`
	Finding    string   `json:"finding"`
	Missing    []string `json:"missing,omitempty"`
	Unexpected []string `json:"unexpected,omitempty"`
}

// Inspect reads a namespace, and compares it with the pod if there is one.
func Inspect(ctx context.Context, netns *dataplane.Namespace, pod *mesh.Pod) (Inspection, error) {
	result := Inspection{Backends: []netfilter.Backend{}, Policies: []string{}, Rules: []LiveRule{}}
	held, err := netns.Read(ctx)
	if err != nil {
		return result, err
	}
	sources := map[ruleKey]string{}
	if pod != nil {
		wanted, err := result.compare(ctx, netns, *pod, held)
		if err != nil {
			return result, err
		}
		eachRule(wanted, func(s capture.Step) {
			// The kernel may hold a rule with a list as one rule for each item.
			for _, s.Rule = range s.Rule.Split(1, 1) {
				sources[ruleKey{netfilter.Sidecar, identity(s)}] = sidecar.Source(*pod, s.Rule.Cause.Setting)
			}
		})
	}
	for _, h := range held {
		result.Backends, result.Policies = appendOnce(result.Backends, h.Backend), appendOnce(result.Policies, h.Policy.Name)
		eachRule(h.Rules, func(s capture.Step) {
			live, chain := s.Rule.Live, string(s.Chain)
			if h.Backend == netfilter.Nftables {
				chain = h.Policy.NftablesChain(s.Chain)
			}
			result.Rules = append(result.Rules, LiveRule{
				Backend: h.Backend, Policy: h.Policy.Name, Table: s.Table.String(), Chain: chain, Rule: live.Text,
				Packets: live.Packets, Bytes: live.Bytes, Source: sources[ruleKey{h.Policy, identity(s)}], Foreign: live.Foreign,
			})
		})
	}
	return result, nil
}

func appendOnce[T comparable](items []T, item T) []T {
	if slices.Contains(items, item) {
		return items
	}
	return append(items, item)
}

func eachRule(rules capture.Ruleset, visit func(capture.Step)) {
	for _, t := range rules {
		for _, c := range t.Chains {
			for _, r := range c.Rules {
				visit(capture.Step{Table: t.TableID, Chain: c.Name, Rule: r})
			}
		}
	}
}

// ruleKey finds the wanted rule that a live one stands for.
type ruleKey struct {
	policy   *netfilter.Policy
	identity string
}

// identity is the same for a live rule and for the wanted one that it starts with.
func identity(s capture.Step) string {
	s.Rule = s.Rule.Split(1, 1)[0]
	return s.Table.String() + iptables.Format(s)
}

// compare fills in the Comparison, and returns the rules that the pod should have.
func (i *Inspection) compare(ctx context.Context, netns *dataplane.Namespace, pod mesh.Pod, held []dataplane.Held) (capture.Ruleset, error) {
	decision, err := sidecar.Decide(pod)
	if err != nil {
		return nil, err
	}
	if !decision.Capture {
		i.Comparison = compareSkipped(pod, decision.Reason, held)
		return nil, nil
	}
	c := &Comparison{}
	i.Comparison = c
	addrs, err := netns.Addrs()
	if err != nil {
		return nil, err
	}
	const advice = "; recreating the pod restores them"
	backend, err := netns.Check(ctx, dataplane.Sidecar{Config: decision.Config, KeepIPv6: true})
	var mismatch *capture.Mismatch
	var otherPolicy *netfilter.OtherPolicyError
	switch {
	case err == nil && backend == netfilter.IstioNftables:
		c.Matches, c.Finding = true, "Istio's own nftables rules capture the pod, and cannot be compared"
	case err == nil:
		c.Matches, c.Finding = true, "The rules are what the pod should have"
	case errors.As(err, &mismatch):
		c.Finding = "The rules are NOT what the pod should have" + advice
		c.list(mismatch, backend)
	case errors.As(err, &otherPolicy):
		c.Finding = fmt.Sprintf("The rules are NOT what the pod should have: it has a sidecar, and %v rules", otherPolicy.Found) + advice
	default:
		c.Finding = "The rules are NOT what the pod should have: " + err.Error() + advice
	}
	return capture.Rules(decision.Config, decision.Config.Families(addrs)...), nil
}

// compareSkipped judges a pod that the plugin does not capture. It should have a sidecar's rules only
// if it has istio-init. Ambient rules are decided by labels that the pod alone does not show.
func compareSkipped(pod mesh.Pod, reason string, held []dataplane.Held) *Comparison {
	has := func(policy *netfilter.Policy) bool {
		return slices.ContainsFunc(held, func(h dataplane.Held) bool { return h.Policy == policy })
	}
	_, hasInitContainer := pod.Container(sidecar.InitContainer)
	skips := "The plugin skips this pod, because " + reason
	switch {
	case hasInitContainer && has(netfilter.Ambient):
		return &Comparison{Finding: skips + ", yet it has ambient rules; recreate it"}
	case hasInitContainer && !has(netfilter.Sidecar):
		return &Comparison{Finding: skips + ", yet it has none; read that container's log"}
	case !hasInitContainer && has(netfilter.Sidecar):
		return &Comparison{Finding: skips + ", yet it has capture rules"}
	case has(netfilter.Ambient):
		return &Comparison{Matches: true, Finding: skips + ". Its rules are ambient, and are not compared"}
	}
	return &Comparison{Matches: true, Finding: skips}
}

func (c *Comparison) list(mismatch *capture.Mismatch, backend netfilter.Backend) {
	text := func(s capture.Step) string {
		if backend == netfilter.Nftables {
			return fmt.Sprintf("%v %s: %s", s.Table, s.Chain, cmp.Or(s.Rule.Live.Text, nftables.Format(s)))
		}
		return fmt.Sprintf("%v: %s", s.Table, cmp.Or(s.Rule.Live.Text, iptables.Format(s)))
	}
	for _, d := range mismatch.Tables {
		for _, s := range d.Absent {
			c.Missing = append(c.Missing, text(s)+" ("+string(s.Rule.Cause.Setting)+")")
		}
		for _, s := range d.Extra {
			if s.Rule.Action.Kind != capture.Unknown { // only the item of its list that is unexpected
				s.Rule.Live.Text = ""
			}
			c.Unexpected = append(c.Unexpected, text(s))
		}
		if len(d.Absent)+len(d.Extra) == 0 {
			c.Unexpected = append(c.Unexpected, d.String())
		}
	}
}

// Print writes the inspection for people.
func (i Inspection) Print(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if len(i.Backends) == 0 {
		fmt.Fprintln(table, "The namespace has no capture rules.")
	}
	if slices.Contains(i.Policies, netfilter.Ambient.Name) {
		fmt.Fprintln(table, "The namespace has ambient rules, which are for the node's ztunnel and not for a sidecar.")
	}
	for _, backend := range i.Backends {
		fmt.Fprintf(table, "Backend: %s\n", backend)
		if backend == netfilter.IstioNftables {
			fmt.Fprintln(table, "These are Istio's own tables; `nft list ruleset` in the namespace shows them.")
		}
		heading := ""
		for _, r := range i.Rules {
			if r.Backend != backend {
				continue
			}
			if heading != r.heading() {
				heading = r.heading()
				fmt.Fprintf(table, "\n%s\nPACKETS\tBYTES\tCHAIN\tRULE\n", heading)
			}
			note := ""
			if r.Foreign {
				note = "  # not ours"
			} else if r.Source != "" {
				note = "  # " + r.Source
			}
			fmt.Fprintf(table, "%d\t%d\t%s\t%s%s\n", r.Packets, r.Bytes, r.Chain, r.Rule, note)
		}
	}
	if c := i.Comparison; c != nil {
		fmt.Fprintf(table, "\n%s.\n", c.Finding)
		for _, rule := range c.Missing {
			fmt.Fprintln(table, "  missing:   ", rule)
		}
		for _, rule := range c.Unexpected {
			fmt.Fprintln(table, "  unexpected:", rule)
		}
	}
	return table.Flush()
}
