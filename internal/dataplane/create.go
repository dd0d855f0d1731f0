package dataplane

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/netfilter/iptables"
	"github.com/mesh-capture/istio-cni/internal/netfilter/nftables"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// create captures a pod that has no rules in use, with the first backend that can.
func (n *Namespace) create(ctx context.Context, want State, options Options) (Result, error) {
	rules := want.Rules()
	userNamespace := n.needsNftables(rules)
	backends, err := options.candidates(userNamespace)
	if err != nil {
		return Result{}, err
	}
	if options.AwaitLoopbackPlugin && len(want.LoopbackAddrs) > 0 {
		awaitLoopbackPlugin(ctx, n.handle.Path())
	}
	// Routes come first: TPROXY rules drop connections without them.
	if _, err := addRoutes(want); err != nil {
		return Result{}, errors.Join(err, undoRoutes(want))
	}
	c := creation{want: want, rules: rules, options: options}
	for _, next := range c.order(backends) {
		if userNamespace && next.backend.IsIptablesFlavor() {
			c.failures = append(c.failures, Failure{next.backend, errUserNamespace})
			continue
		}
		captured, err := c.try(ctx, next)
		if captured {
			return Result{Backend: next.backend, Changed: true, HostChoice: !userNamespace, PassedOver: c.failures, Unspared: c.unspared},
				errors.Join(err, c.undoPostponed(ctx))
		}
		if err != nil {
			return Result{PassedOver: c.failures}, remedy.Wrap(fmt.Errorf("%w; %w", c.failures, err), "recreate the pod")
		}
		if ctx.Err() != nil {
			break
		}
	}
	err = &remedy.Error{Cause: fmt.Errorf("no backend could install the rules: %w", c.failures), Remedy: c.failures.Remedy()}
	if len(c.postponed) == 0 {
		err = errors.Join(err, undoRoutes(want))
	}
	return Result{PassedOver: c.failures}, err
}

// creation is the search for a backend that can capture one pod. Its methods run in the pod's namespace.
type creation struct {
	want     State
	rules    capture.Ruleset
	options  Options
	failures Failures
	// postponed are the attempts whose rules must stay until another backend has taken over.
	postponed []attempt
	unspared  error
}

// attempt is one backend's turn.
type attempt struct {
	backend netfilter.Backend
	// remembered is set if the node expects it to fail.
	remembered *record
	// newTables are those that iptables' nft flavour makes in this attempt.
	newTables []capture.TableID
}

// order puts the backends that the node expects to fail after the others.
func (c *creation) order(backends []netfilter.Backend) []attempt {
	var first, last []attempt
	records := c.options.Memory.read()
	for _, backend := range backends {
		i := slices.IndexFunc(records, func(r record) bool { return r.Backend == backend && r.holdsFor(c.want, c.rules) })
		if i < 0 {
			first = append(first, attempt{backend: backend})
		} else {
			last = append(last, attempt{backend: backend, remembered: &records[i]})
		}
	}
	return append(first, last...)
}

// try gives a backend its turn. If that fails, it notes why and removes what the backend wrote. An error
// means that no other backend may be tried, since rules of this one are in use.
func (c *creation) try(ctx context.Context, a attempt) (captured bool, err error) {
	if a.remembered != nil && len(a.remembered.Modules) > 0 {
		// Asking for just these costs a few runs of modprobe, where the whole attempt costs dozens.
		modules := a.remembered.neededModules(c.want.Policy, c.rules)
		if missing := missingModules(modules); len(missing) == len(modules) {
			c.failures = append(c.failures, Failure{a.backend, missing})
			return false, nil
		}
	}
	err = c.write(ctx, &a)
	if err == nil && c.options.Probe != nil {
		err = c.options.Probe(ctx)
	}
	written := err == nil
	if written && c.options.ReadBack {
		err = readBack(ctx, c.want, a.backend)
	}
	if err == nil || written && mayBeInUse(a.backend) {
		if a.remembered != nil {
			c.options.Memory.forget(*a.remembered)
		}
		return true, err
	}

	failure := Failure{a.backend, err}
	c.failures = append(c.failures, failure)
	// The pod's validation may have passed on the part that went in, and its application be starting.
	if c.options.ReadBack && errors.Is(err, detect.ErrNotSeen) && mayBeInUse(a.backend) {
		c.postponed = append(c.postponed, a)
	} else if err := c.undo(ctx, a); err != nil {
		return false, err
	}
	if c.options.Memory != "" && a.remembered == nil {
		if fault, ok := faultOfTheNode(ctx, failure, c.want.Families); ok {
			c.options.Memory.add(fault)
		}
	}
	return false, nil
}

func (c *creation) write(ctx context.Context, a *attempt) (err error) {
	driver := driverFor(a.backend, c.want.Policy)
	if programs, ok := driver.(iptables.Driver); ok {
		programs.FamiliesAtOnce = c.options.FamiliesAtOnce
		driver = programs
	}
	create := func() error { return driver.Create(ctx, c.rules) }
	switch {
	case a.backend == netfilter.IptablesNFT:
		a.newTables, _ = nftables.NewIptablesTables(c.rules) // without nf_tables, Create fails too
	case a.backend == netfilter.IptablesLegacy && !iptables.LegacyIsLoaded(c.rules):
		// A legacy table can never be taken out of a namespace, so the node's first try is not made in a pod.
		_, err = elsewhere(create)
	}
	switch {
	case err != nil:
	case c.options.SpareConnections:
		err = c.createSparing(ctx, driver)
	default:
		err = create()
	}
	return nameMissingModules(ctx, err, a.backend, c.want.Policy, c.rules)
}

// createSparing writes the mangle tables first. They redirect nothing, but they use conntrack and so start it in
// the namespace. From then on it tracks each new connection itself, and none can open unseen before the nat tables are in.
func (c *creation) createSparing(ctx context.Context, driver driver) error {
	isMangle := func(t capture.Table) bool { return t.Name == capture.Mangle }
	mangle := slices.DeleteFunc(slices.Clone(c.rules), func(t capture.Table) bool { return !isMangle(t) })
	if err := driver.Create(ctx, mangle); err != nil {
		return err
	}
	c.unspared = spareConnections(c.want.Families)
	return driver.Create(ctx, slices.DeleteFunc(slices.Clone(c.rules), isMangle))
}

// undo removes what a failed attempt wrote. It fails only if some of that may still be in use.
func (c *creation) undo(ctx context.Context, a attempt) error {
	// Whole tables go first, since that needs no program, and the program is what has just failed.
	err := nftables.DeleteIptablesTables(c.want.Policy, a.newTables)
	if left, lookErr := detect.TakeSnapshot(a.backend, c.want.Policy); lookErr != nil || !left.IsEmpty() {
		_, err = driverFor(a.backend, c.want.Policy).Reconcile(context.WithoutCancel(ctx), nil)
	}
	if err != nil && mayBeInUse(a.backend) {
		return fmt.Errorf("remove what %s wrote: %w", a.backend, err)
	}
	return nil
}

func (c *creation) undoPostponed(ctx context.Context) error {
	var errs []error
	for _, a := range c.postponed {
		errs = append(errs, c.undo(ctx, a))
	}
	return errors.Join(errs...)
}

// mayBeInUse is false only if the kernel shows that none of a backend's rules is hooked in.
func mayBeInUse(backend netfilter.Backend) bool {
	tables, err := detect.Scan()
	return err != nil || slices.ContainsFunc(tables.On(backend), detect.Table.InUse)
}

// candidates turns the settings into the backends to try. A pod that needs nftables for its user namespace
// gets it even under netfilter.Iptables. Only those who named a flavour for this very pod are refused.
func (o Options) candidates(userNamespace bool) ([]netfilter.Backend, error) {
	settings := o.Backends
	if len(settings) == 0 {
		settings = []netfilter.Backend{netfilter.Auto}
	}
	var backends []netfilter.Backend
	for _, setting := range settings {
		backends = append(backends, setting.Candidates()...)
	}
	switch {
	case !userNamespace || slices.Contains(backends, netfilter.Nftables):
		return backends, nil
	case o.NodeWide || slices.Contains(settings, netfilter.Iptables):
		return append(backends, netfilter.Nftables), nil
	}
	return nil, remedy.Wrap(errUserNamespace, "use nftables, or let the backend be chosen")
}

func undoRoutes(want State) error {
	_, err := removeRoutes(want)
	return err
}
