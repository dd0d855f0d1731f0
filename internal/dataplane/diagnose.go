package dataplane

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/netfilter/nftables"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// modulesFor lists the kernel modules that a backend needs for these rules.
func modulesFor(backend netfilter.Backend, policy *netfilter.Policy, rules capture.Ruleset) netfilter.Modules {
	modules := driverFor(backend, policy).Modules(rules)
	if backend == netfilter.IptablesNFT {
		return append(nftables.CoreModules(), modules...)
	}
	return modules
}

// missingModules asks in a temporary namespace, since some questions create a table. A process that may
// not make one asks in the calling thread's.
func missingModules(modules netfilter.Modules) (missing MissingModules) {
	ask := func() error {
		missing = modules.Missing()
		return nil
	}
	if tried, _ := elsewhere(ask); !tried {
		return modules.Missing()
	}
	return missing
}

// nameMissingModules replaces the error of a failed write, if the kernel lacks modules that the rules need.
func nameMissingModules(ctx context.Context, err error, backend netfilter.Backend, policy *netfilter.Policy, rules capture.Ruleset) error {
	if err == nil || isBesideTheBackend(ctx, err) || errors.Is(err, detect.ErrNotSeen) || Differs(err) {
		return err
	}
	if missing := missingModules(modulesFor(backend, policy, rules)); len(missing) > 0 {
		return missing
	}
	return err
}

// isBesideTheBackend is true of a failure that came before the backend could show whether it works.
func isBesideTheBackend(ctx context.Context, err error) bool {
	return ctx.Err() != nil || errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrPermission)
}

// faultOfTheNode decides whether a failure would hit other pods too, and if so returns what to remember.
// The pod's own settings or tables may be the cause, so it tries a default pod in an empty namespace.
func faultOfTheNode(ctx context.Context, f Failure, families []capture.Family) (record, bool) {
	if missing, ok := errors.AsType[MissingModules](f.Err); ok {
		return record{Backend: f.Backend, Modules: missing}, true
	}
	if isBesideTheBackend(ctx, f.Err) {
		return record{}, false
	}
	_, err := elsewhere(func() error {
		return driverFor(f.Backend, netfilter.Sidecar).Create(ctx, capture.Rules(capture.DefaultConfig(), families...))
	})
	if err == nil || ctx.Err() != nil {
		return record{}, false
	}
	return record{Backend: f.Backend, Reason: err.Error(), Families: families}, true
}

// holdsFor reports whether the remembered fault would hit a pod with these rules.
func (r record) holdsFor(want State, rules capture.Ruleset) bool {
	if len(r.Modules) > 0 {
		return len(r.neededModules(want.Policy, rules)) > 0
	}
	return !slices.ContainsFunc(r.Families, func(f capture.Family) bool { return !slices.Contains(want.Families, f) })
}

// neededModules are those of the record's that the rules need.
func (r record) neededModules(policy *netfilter.Policy, rules capture.Ruleset) netfilter.Modules {
	return slices.DeleteFunc(modulesFor(r.Backend, policy, rules), func(m netfilter.Module) bool { return !slices.Contains(r.Modules, m.Name) })
}

// elsewhere runs fn in a temporary namespace. It does nothing if this process cannot make or enter one.
func elsewhere(fn func() error) (tried bool, err error) {
	netns, makeErr := Temporary()
	if makeErr != nil {
		return false, nil
	}
	defer netns.Close()
	_ = netns.Do(func() error { // fails only if fn was not tried
		tried, err = true, fn()
		return nil
	})
	return tried, err
}
