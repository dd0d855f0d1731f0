package dataplane

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Existing is what Apply does about rules of the same policy that are already there.
type Existing int

// The choices. Under all but Replace, Istio's own nftables rules count as the wanted ones.
const (
	// Complete adds missing tables. If more differs, it changes nothing and returns an error that Differs accepts.
	Complete Existing = iota
	// Keep changes nothing in a pod that is Captured, and is otherwise Complete.
	Keep
	// ReplaceIfDifferent is Complete where that is enough, and otherwise Replace.
	ReplaceIfDifferent
	// Replace makes the rules the wanted ones, and removes those on other backends.
	Replace
)

// Differs reports whether an error means that the live rules or routes were made from other settings.
func Differs(err error) bool {
	_, mismatch := errors.AsType[*capture.Mismatch](err)
	return mismatch || errors.Is(err, ErrOtherRoutes)
}

// Options are Apply's choices.
type Options struct {
	// Note records the captured flows in the namespace, as Namespace.Note does, without entering it again.
	Note bool
	// Backends are tried in order in a namespace with no rules, and none means netfilter.Auto. In any
	// other namespace the existing rules decide, so that a pod never has two backends. The exception is
	// a pod in a user namespace whose new rules match a UID, which moves from iptables to nftables.
	Backends []netfilter.Backend
	// NodeWide says that Backends is a setting for all of a node's pods. A pod in a user namespace, whose
	// UIDs only nftables can match, then gets that backend even if a flavour of iptables is named.
	NodeWide bool
	// Memory, if set, is consulted for the order of Backends, and told of those that cannot work on this node.
	Memory   Memory
	Existing Existing
	// AwaitLoopbackPlugin is for a caller that the container runtime started, beside CNI's loopback plugin.
	AwaitLoopbackPlugin bool
	// SpareConnections is for a running pod that joins. The TCP connections that it has open carry on
	// uncaptured, where they would otherwise be reset. Every new one is captured.
	SpareConnections bool
	// FamiliesAtOnce is for a sandbox in which nothing runs yet. See iptables.Driver.
	FamiliesAtOnce bool

	// Every write is confirmed to be hooked in. ReadBack also compares each rule, as Check does, and is for
	// a pod whose containers have started. Its validation may pass the moment that rules are hooked in, and its
	// application would start uncaptured if they went again. So rules that read back wrongly stay, and Apply
	// returns the error; and part of a backend's rules is removed only once another backend has written all.
	ReadBack bool
	// Probe is called in a namespace that had no rules, once a backend has written some. If it fails, they
	// are removed and the backend is passed over. It is for temporary namespaces, where no pod relies on them.
	Probe func(context.Context) error
}

// Result is what Apply did.
type Result struct {
	Backend netfilter.Backend
	Changed bool
	// HostChoice is true when Backend depended on the host alone: not on existing rules or a user namespace.
	HostChoice bool
	// PassedOver has the backends that were tried first, and why each failed. It is set with an error too.
	// One that was put off because of the Memory is not among them, so a node's fault is not reported for every pod.
	PassedOver Failures
	// Unspared is why SpareConnections failed for some or all connections. The pod is captured all the same.
	Unspared error
	// WithoutIPv6 is why an ambient pod that has no global IPv6 address was given only IPv4 rules.
	WithoutIPv6 error
}

// Apply gives the namespace the wanted rules, addresses and routes. It is the one way in which the
// plugin, istio-init, repair, enrolment and doctor capture a pod. If it cannot write the rules in a namespace
// that had none, it leaves none.
func (n *Namespace) Apply(ctx context.Context, wanted Wanted, options Options) (result Result, err error) {
	err = n.locked(ctx, func() error {
		want, tables, err := observe(wanted)
		if err != nil {
			return err
		}
		result, err = n.apply(ctx, want, tables, options)
		touched := result.Changed
		if err != nil && want.Fallback != nil && ctx.Err() == nil && !Differs(err) {
			want = *want.Fallback
			result, err = n.fallBack(ctx, want, options, err)
		}
		touched = touched || result.Changed
		if touched && want.Policy == netfilter.Ambient {
			forget(endedConnectionsOf(want.Families), staleDNSQueries(want.DNSFamilies, want.SomeDNSExcluded))
		} else if touched {
			forget(endedConnectionsOf(want.Families))
		}
		if err == nil && options.Note {
			_ = note(want.Flows) // the pod is captured all the same, and CHECK can do without
		}
		return err
	})
	return result, err
}

// fallBack applies a State's Fallback, after the State itself failed for the given cause.
func (n *Namespace) fallBack(ctx context.Context, fallback State, options Options, cause error) (Result, error) {
	_, tables, err := observe(fallback) // the failure may have left some
	if err != nil {
		return Result{}, err
	}
	result, err := n.apply(ctx, fallback, tables, options)
	if err == nil {
		result.WithoutIPv6 = cause
	}
	return result, err
}

// apply is Apply for the calling thread's namespace, which is locked and has these tables.
func (n *Namespace) apply(ctx context.Context, want State, tables detect.Tables, options Options) (Result, error) {
	if len(tables) == 0 {
		return n.create(ctx, want, options)
	}
	backend, captured, err := capturingBackend(tables, want)
	if err != nil {
		return Result{}, err
	}
	if captured && (options.Existing == Keep || backend == netfilter.IstioNftables && options.Existing != Replace) {
		return Result{Backend: backend}, nil
	}
	var unspared error
	if options.SpareConnections && !captured {
		unspared = spareConnections(want.Families)
	}
	if options.Existing == ReplaceIfDifferent && checkOneBackend(want, tables) != nil {
		options.Existing = Replace
	}
	holding, write := backendsHolding(tables), update
	if n.mustMove(ctx, want, holding[0], options.Existing) {
		write = moveToNftables
	}
	result, err := write(ctx, want, holding, options)
	result.Unspared = unspared
	// iptables-save prints the rules of a dormant table too, so they can read as right and capture nothing.
	if err == nil && !result.Changed && !captured {
		err = fmt.Errorf("%w: %s has the pod's rules, but no packet enters them", detect.ErrNotSeen, result.Backend)
	}
	// Leftovers that nothing enters do not tie the pod to a backend that cannot be written.
	if errors.Is(err, detect.ErrNotSeen) && !slices.ContainsFunc(tables, detect.Table.InUse) && !mayBeInUse(result.Backend) {
		return n.create(ctx, want, options)
	}
	return result, err
}

// observe returns what the calling thread's namespace should have, and the tables that it has of
// that policy. If another policy's are in the way, the error is a *netfilter.OtherPolicyError.
func observe(wanted Wanted) (State, detect.Tables, error) {
	addrs, err := listAddrs()
	if err != nil {
		return State{}, nil, err
	}
	tables, err := detect.Scan()
	if err != nil {
		return State{}, nil, err
	}
	pod := Pod{Addrs: addrs, LoopbackIPv6: loopbackHasIPv6(addrs)}
	for _, t := range tables {
		if t.Family == capture.IPv6 && t.InUse() {
			pod.CapturesIPv6, pod.RedirectsIPv6 = true, pod.RedirectsIPv6 || t.Name == capture.NAT
		}
	}
	want := wanted.StateFor(pod)
	return want, tables.Of(want.Policy), tables.Conflict(want.Policy)
}

func readBack(ctx context.Context, want State, backend netfilter.Backend) error {
	if err := check(ctx, want, backend); err != nil {
		// Not wrapped: a Mismatch here is our own failure, and must not pass for rules that were there before.
		return fmt.Errorf("the rules did not read back as written: %s", err.Error())
	}
	return nil
}

// update brings existing rules up to date on the first of the backends that hold some.
func update(ctx context.Context, want State, holding []netfilter.Backend, options Options) (result Result, err error) {
	result.Backend = holding[0]
	if result.Backend == netfilter.IstioNftables {
		result.Backend = netfilter.Nftables
	}
	if options.Existing != Replace {
		result.Changed, err = complete(ctx, want, result.Backend)
	}
	if options.Existing == Replace || options.Existing == ReplaceIfDifferent && Differs(err) {
		result.Changed, err = replace(ctx, want, result.Backend, holding)
	}
	if err == nil && result.Changed && options.ReadBack {
		err = readBack(ctx, want, result.Backend)
	}
	return result, err
}

// complete adds the tables and routes that are missing, provided that nothing else differs.
func complete(ctx context.Context, want State, backend netfilter.Backend) (changed bool, err error) {
	driver, rules := driverFor(backend, want.Policy), want.Rules()
	// Rules that differ must leave the routes unchanged too, so find that out first.
	err = driver.Check(ctx, rules)
	mismatch, differ := errors.AsType[*capture.Mismatch](err)
	tablesMissing := differ && mismatch.OnlyMissing()
	if err != nil && !tablesMissing {
		return false, explainMissingProgram(backend, err)
	}
	if err := checkNoOtherRoutes(want); err != nil {
		return false, err
	}
	routed, err := addRoutes(want)
	if err != nil || !tablesMissing {
		return routed, err
	}
	written, err := driver.Apply(ctx, rules)
	return routed || written, explainWrite(ctx, backend, want, err)
}

// replace adds what is new before it removes what is old, so that traffic is captured throughout.
func replace(ctx context.Context, want State, backend netfilter.Backend, holding []netfilter.Backend) (changed bool, err error) {
	routed, err := addRoutes(want)
	if err != nil {
		return routed, err
	}
	written, err := driverFor(backend, want.Policy).Reconcile(ctx, want.Rules())
	if err != nil {
		return routed || written, explainWrite(ctx, backend, want, err)
	}
	others := slices.DeleteFunc(slices.Clone(holding), func(b netfilter.Backend) bool {
		return driverFor(b, want.Policy) == driverFor(backend, want.Policy)
	})
	removed, err := removeRules(ctx, want.Policy, others)
	pruned, pruneErr := pruneRoutes(want)
	return routed || written || removed || pruned, errors.Join(err, pruneErr)
}
