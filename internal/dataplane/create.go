package dataplane

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// Failure is why one backend could not capture a pod.
type Failure struct {
	Backend netfilter.Backend
	Err     error
}

func (f Failure) Error() string {
	return fmt.Sprintf("%s: %s", f.Backend, strings.ReplaceAll(f.Err.Error(), "\n", "; "))
}

func (f Failure) Unwrap() error { return f.Err }

// Failures has one Failure for each backend that was tried, in order. As an error it is one line.
type Failures []Failure

// Strings returns the text of each.
func (fs Failures) Strings() []string {
	var texts []string
	for _, f := range fs {
		texts = append(texts, f.Error())
	}
	return texts
}

func (fs Failures) Error() string { return strings.Join(fs.Strings(), "; ") }

func (fs Failures) Unwrap() []error {
	var errs []error
	for _, f := range fs {
		errs = append(errs, f)
	}
	return errs
}

// Logger is the part of slog.Logger that Log needs. Naming that type would link its package into the plugin.
type Logger interface {
	Info(message string, attributes ...any)
}

// Log writes a line for each.
func (fs Failures) Log(log Logger) {
	for _, f := range fs {
		log.Info("a backend was passed over", "backend", f.Backend, "reason", f.Err.Error())
	}
}

var errUserNamespace = errors.New("the pod has its own user namespace, where iptables cannot match the proxy's UID from outside")

// create captures a pod that has no rules, with the first backend that can.
func (n *Namespace) create(ctx context.Context, want State, options Options) (Result, error) {
	userNamespace := n.inOtherUserNamespace()
	backends, err := candidates(options.Backends, userNamespace)
	if err != nil {
		return Result{}, err
	}
	// Routes come first: TPROXY rules drop connections without them.
	if _, err := addRoutes(want); err != nil {
		return Result{}, errors.Join(err, undoRoutes(want))
	}
	rules := want.Rules()
	var failures Failures
	for _, backend := range backends {
		if userNamespace && backend.IsIptablesFlavor() {
			failures = append(failures, Failure{backend, errUserNamespace})
			continue
		}
		driver := driverFor(backend, want.Policy)
		err := driver.Create(ctx, rules)
		if err == nil && options.Probe != nil {
			err = options.Probe(ctx)
		}
		written := err == nil
		if written && options.ReadBack {
			err = readBack(ctx, want, backend)
		}
		if err == nil || written && mayBeInUse(backend) {
			return Result{Backend: backend, Changed: true, HostChoice: !userNamespace, PassedOver: failures}, err
		}
		// Some of its tables may have gone in, and must not stay beside the next backend's.
		_, undoErr := driver.Reconcile(context.WithoutCancel(ctx), nil)
		if undoErr != nil {
			err = errors.Join(err, fmt.Errorf("undo it: %w", undoErr))
		}
		failures = append(failures, Failure{backend, err})
		if undoErr != nil || ctx.Err() != nil {
			break
		}
	}
	advice := "check that the kernel has netfilter's nat, redirect and owner modules (and tproxy for that mode)"
	if !slices.Contains(backends, netfilter.Nftables) && errors.Is(failures, exec.ErrNotFound) {
		advice = "install iptables, or use the nftables backend, which needs no program"
	}
	err = &remedy.Error{Cause: fmt.Errorf("no backend could install the rules: %w", failures), Remedy: advice}
	return Result{PassedOver: failures}, errors.Join(err, undoRoutes(want))
}

// mayBeInUse is false only if the kernel shows that none of a backend's rules is hooked in.
func mayBeInUse(backend netfilter.Backend) bool {
	tables, err := detect.Scan()
	return err != nil || slices.ContainsFunc(tables.On(backend), detect.Table.InUse)
}

// candidates turns settings into the backends to try. A pod in a user namespace needs nftables, and
// gets it even under netfilter.Iptables. Only those who named a flavour are refused.
func candidates(settings []netfilter.Backend, userNamespace bool) ([]netfilter.Backend, error) {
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
	case slices.Contains(settings, netfilter.Iptables):
		return append(backends, netfilter.Nftables), nil
	}
	return nil, remedy.Wrap(errUserNamespace, "use nftables, or let the backend be chosen")
}

func undoRoutes(want State) error {
	_, err := removeRoutes(want)
	return err
}
