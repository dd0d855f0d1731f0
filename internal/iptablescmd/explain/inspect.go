package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/pkg/capture"
	"github.com/mesh-capture/istio-cni/pkg/iptables"
	"github.com/mesh-capture/istio-cni/pkg/nftables"
)

// Inspection is a namespace's live rules. Its JSON is an interface for scripts.
type Inspection struct {
	// Backends have capture chains; the one in use is first.
	Backends []dataplane.Backend `json:"backends"`
	Rules    []LiveRule          `json:"rules"`
	// Comparison is there when the pod was given.
	Comparison *Comparison `json:"comparison,omitempty"`
}

// LiveRule is a rule in the kernel. Counters in the nat table count connections.
type LiveRule struct {
	Backend dataplane.Backend `json:"backend"`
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

// Comparison is how the live rules differ from those that the pod should have.
type Comparison struct {
	Matches    bool     `json:"matches"`
	Finding    string   `json:"finding"`
	Missing    []string `json:"missing,omitempty"`
	Unexpected []string `json:"unexpected,omitempty"`
}

// Inspect reads a namespace, and compares it with the pod if there is one.
func Inspect(ctx context.Context, netns *dataplane.Namespace, pod *mesh.Pod) (Inspection, error) {
	result := Inspection{Backends: []dataplane.Backend{}, Rules: []LiveRule{}}
	held, err := netns.Read(ctx)
	if err != nil {
		return result, err
	}
	sources := map[string]string{}
	if pod != nil {
		wanted, err := result.compare(ctx, netns, *pod, held)
		if err != nil {
			return result, err
		}
		eachRule(wanted, func(s capture.Step) { sources[identity(s)] = sidecar.Source(*pod, s.Rule.Cause.Setting) }, true)
	}
	for _, h := range held {
		result.Backends = append(result.Backends, h.Backend)
		eachRule(h.Rules, func(s capture.Step) {
			live := s.Rule.Live
			result.Rules = append(result.Rules, LiveRule{h.Backend, s.Table.String(), string(s.Chain), live.Text,
				live.Packets, live.Bytes, sources[identity(s)], live.Foreign})
		}, false)
	}
	return result, nil
}

func eachRule(rules capture.Ruleset, visit func(capture.Step), split bool) {
	for _, t := range rules {
		for _, c := range t.Chains {
			for _, whole := range c.Rules {
				parts := []capture.Rule{whole}
				if split {
					parts = whole.Split(1, 1)
				}
				for _, r := range parts {
					visit(capture.Step{Table: t.TableID, Chain: c.Name, Rule: r})
				}
			}
		}
	}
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
	c := &Comparison{}
	i.Comparison = c
	if !decision.Capture {
		_, selfServed := pod.Container(sidecar.InitContainer)
		c.Matches, c.Finding = selfServed == (len(held) > 0), "The plugin skips this pod, because "+decision.Reason
		if !c.Matches {
			c.Finding += map[bool]string{true: ", yet it has none; read that container's log", false: ", yet it has capture rules"}[selfServed]
		}
		return nil, nil
	}
	addrs, err := netns.Addrs()
	if err != nil {
		return nil, err
	}
	const remedy = "; recreating the pod restores them"
	backend, err := netns.Check(ctx, decision.Config)
	var mismatch *capture.Mismatch
	switch {
	case err == nil && backend == dataplane.IstioNftables:
		c.Matches, c.Finding = true, "Istio's own nftables rules capture the pod, and cannot be compared"
	case err == nil:
		c.Matches, c.Finding = true, "The rules are what the pod should have"
	case errors.As(err, &mismatch):
		c.Finding = "The rules are NOT what the pod should have" + remedy
		c.list(mismatch, backend)
	default:
		c.Finding = "The rules are NOT what the pod should have: " + err.Error() + remedy
	}
	return capture.Rules(decision.Config, decision.Config.Families(addrs)...), nil
}

func (c *Comparison) list(mismatch *capture.Mismatch, backend dataplane.Backend) {
	text := func(s capture.Step) string {
		if backend == dataplane.Nftables {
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
	for _, backend := range i.Backends {
		fmt.Fprintf(table, "Backend: %s\n", backend)
		if backend == dataplane.IstioNftables {
			fmt.Fprintln(table, "These are Istio's own tables; `nft list ruleset` in the namespace shows them.")
		}
		heading := ""
		for _, r := range i.Rules {
			if r.Backend != backend {
				continue
			}
			if r.Table != heading {
				heading = r.Table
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
