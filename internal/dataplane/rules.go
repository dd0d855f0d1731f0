package dataplane

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Existing is what Apply does about rules that are already there.
type Existing int

// The choices. Under all but Replace, Istio's own nftables rules count as the wanted ones.
const (
	// Complete adds missing tables, and returns a *capture.Mismatch or ErrOtherRoutes with no change if more differs.
	Complete Existing = iota
	// Keep changes nothing in a pod that is Captured, and is otherwise Complete.
	Keep
	// Replace makes the rules the wanted ones.
	Replace
)

// Options are Apply's choices.
type Options struct {
	// Backend is used in a namespace with no rules. Elsewhere the rules decide, so a pod never has two.
	Backend  Backend
	Existing Existing
	// KeepIPv6 goes on capturing IPv6 where it is, though an IPv6-only pod has since gained an IPv4 address.
	KeepIPv6 bool
}

// Result is what Apply did.
type Result struct {
	Backend Backend
	Changed bool
	// HostChoice is true when Backend came from the host alone: not from existing rules or a user namespace.
	HostChoice bool
}

// state is what a namespace has, and what a Config wants in it.
type state struct {
	config   capture.Config
	families []capture.Family
	tables   []detect.Table
}

func look(config capture.Config, keepIPv6 bool) (state, error) {
	addrs, err := listAddrs()
	if err != nil {
		return state{}, err
	}
	tables, err := detect.Take()
	if keepIPv6 && slices.ContainsFunc(tables, func(t detect.Table) bool { return t.Family == capture.IPv6 && len(t.Hooked) > 0 }) {
		config.DualStack = true
	}
	return state{config, config.Families(addrs), tables}, err
}

func (s state) rules() capture.Ruleset { return capture.Rules(s.config, s.families...) }

// Apply gives the namespace the rules and routes of a Config. If it fails in a namespace that had no
// rules, it leaves none.
func (n *Namespace) Apply(ctx context.Context, config capture.Config, options Options) (result Result, err error) {
	err = n.locked(ctx, func() error {
		s, err := look(config, options.KeepIPv6)
		if err != nil {
			return err
		}
		held := holders(s.tables)
		backend, captured := capturing(s.tables, config, s.families)
		switch {
		case len(held) == 0:
			result, err = n.create(ctx, s, options.Backend)
		case captured && (options.Existing == Keep || backend == IstioNftables && options.Existing != Replace):
			result.Backend = backend
		default:
			result, err = update(ctx, s, held, options.Existing == Replace)
		}
		return err
	})
	return result, err
}

func (n *Namespace) create(ctx context.Context, s state, choice Backend) (Result, error) {
	userNamespace := n.inOtherUserNamespace()
	candidates, err := choice.candidates(userNamespace)
	if err != nil {
		return Result{}, err
	}
	// Routes come first: TPROXY rules drop connections without them.
	if _, err := addRoutes(s.config, s.families); err != nil {
		return Result{}, errors.Join(err, dropRoutes(s.config))
	}
	rules := s.rules()
	var failures attempts
	for _, backend := range candidates {
		err := backend.driver().Create(ctx, rules)
		if err == nil {
			return Result{Backend: backend, Changed: true, HostChoice: !userNamespace}, nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", backend, err))
		// Some of its tables may have gone in, and must not stay beside the next backend's.
		if _, err := backend.driver().Remove(context.WithoutCancel(ctx)); err != nil {
			failures = append(failures, fmt.Errorf("undo %s: %w", backend, err))
			break
		}
		if ctx.Err() != nil {
			break
		}
	}
	remedy := "check that the kernel has netfilter's nat, redirect and owner modules (and tproxy for that mode)"
	if !slices.Contains(candidates, Nftables) && errors.Is(failures, exec.ErrNotFound) {
		remedy = "install iptables, or use the nftables backend, which needs no program"
	}
	return Result{}, errors.Join(fmt.Errorf("no backend could install the rules: %w; %s", failures, remedy), dropRoutes(s.config))
}

// attempts is one error for each backend tried, on one line.
type attempts []error

func (a attempts) Unwrap() []error { return a }

func (a attempts) Error() string { return strings.ReplaceAll(errors.Join(a...).Error(), "\n", "; ") }

func update(ctx context.Context, s state, held []Backend, replace bool) (Result, error) {
	result := Result{Backend: held[0]}
	if result.Backend == IstioNftables {
		result.Backend = Nftables
	}
	driver, rules := result.Backend.driver(), s.rules()
	write := driver.Reconcile
	if !replace {
		// Rules that differ must leave the routes unchanged too, so find that out first.
		write = driver.Apply
		var mismatch *capture.Mismatch
		if err := driver.Check(ctx, rules); err == nil {
			write = func(context.Context, capture.Ruleset) (bool, error) { return false, nil }
		} else if !errors.As(err, &mismatch) || !mismatch.OnlyMissing() {
			return result, needsPrograms(result.Backend, err)
		}
		if err := checkNoOtherRoutes(s.config, s.families); err != nil {
			return result, err
		}
	}
	routed, err := addRoutes(s.config, s.families)
	if err != nil {
		return result, err
	}
	if result.Changed, err = write(ctx, rules); err != nil {
		return result, needsPrograms(result.Backend, err)
	}
	result.Changed = result.Changed || routed
	if !replace {
		return result, nil
	}
	others := slices.DeleteFunc(held, func(b Backend) bool { return b.driver() == driver })
	removed, err := removeFrom(ctx, others)
	pruned, pruneErr := pruneRoutes(s.config, s.families)
	result.Changed = result.Changed || removed || pruned
	return result, errors.Join(err, pruneErr)
}

func needsPrograms(backend Backend, err error) error {
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("the pod has %s rules, but %w; install that flavour of iptables", backend, err)
	}
	return err
}

func removeFrom(ctx context.Context, backends []Backend) (changed bool, err error) {
	for _, backend := range backends {
		removed, err := backend.driver().Remove(ctx)
		if changed = changed || removed; err != nil {
			return changed, needsPrograms(backend, err)
		}
	}
	return changed, nil
}

// Remove deletes the capture rules of every backend, and the routes. It needs none of the settings
// that they were made with; config's mark and table only help it to find the routes that Istio made.
func (n *Namespace) Remove(ctx context.Context, config capture.Config) (changed bool, err error) {
	err = n.locked(ctx, func() error {
		tables, err := detect.Take()
		if err != nil {
			return err
		}
		if changed, err = removeFrom(ctx, holders(tables)); err != nil {
			return err
		}
		pruned, err := pruneRoutes(config, nil)
		changed = changed || pruned
		return err
	})
	return changed, err
}

// Captured reports whether some backend has rules hooked in for each family and direction that the
// Config captures, whoever wrote them and whatever they say. It starts no process and takes no lock.
func (n *Namespace) Captured(config capture.Config) (backend Backend, captured bool, err error) {
	err = n.do(func() error {
		s, err := look(config, false)
		backend, captured = capturing(s.tables, config, s.families)
		return err
	})
	return backend, captured && err == nil, err
}

// ErrNoRules is Check's error for a namespace with no capture rules at all.
var ErrNoRules = errors.New("the pod has no capture rules")

// Check verifies the rules and routes, as with KeepIPv6. Rules that differ give a *capture.Mismatch.
func (n *Namespace) Check(ctx context.Context, config capture.Config) (backend Backend, err error) {
	err = n.locked(ctx, func() error {
		s, err := look(config, true)
		if err != nil {
			return err
		}
		held := holders(s.tables)
		if len(held) == 0 {
			return ErrNoRules
		}
		if backend = held[0]; backend != IstioNftables {
			err = needsPrograms(backend, backend.driver().Check(ctx, s.rules()))
		} else if _, captured := capturing(s.tables, config, s.families); !captured {
			err = ErrNoRules
		}
		if err != nil {
			return err
		}
		return checkRoutes(config, s.families)
	})
	return backend, err
}

// Held is the rules that one backend holds. Those of IstioNftables cannot be read.
type Held struct {
	Backend Backend
	Rules   capture.Ruleset
}

// Read returns the live rules of each backend that has any, the one in use first.
func (n *Namespace) Read(ctx context.Context) (all []Held, err error) {
	err = n.locked(ctx, func() error {
		tables, err := detect.Take()
		for _, backend := range holders(tables) {
			held := Held{Backend: backend}
			if backend != IstioNftables {
				if held.Rules, err = backend.driver().Read(ctx); err != nil {
					return needsPrograms(backend, err)
				}
			}
			all = append(all, held)
		}
		return err
	})
	return all, err
}
