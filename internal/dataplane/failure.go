package dataplane

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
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

// MissingModules names the kernel modules for lack of which a backend failed. It takes the place of the
// backend's own error, which for nftables is only "no such file or directory".
type MissingModules []string

func (m MissingModules) Error() string {
	if len(m) == 1 {
		return "the kernel lacks the module " + m[0]
	}
	return "the kernel lacks the modules " + strings.Join(m, ", ")
}

// Failures has one Failure for each backend that was tried, in order.
type Failures []Failure

// Strings returns the text of each.
func (fs Failures) Strings() []string {
	var texts []string
	for _, f := range fs {
		texts = append(texts, f.Error())
	}
	return texts
}

// Error is one line. It names each missing module once, however many backends need it.
func (fs Failures) Error() string {
	var texts []string
	var modules MissingModules
	neededBy := map[string][]string{}
	for _, f := range fs {
		missing, ok := errors.AsType[MissingModules](f.Err)
		if !ok {
			texts = append(texts, f.Error())
		}
		for _, name := range missing {
			if neededBy[name] == nil {
				modules = append(modules, name)
			}
			neededBy[name] = append(neededBy[name], string(f.Backend))
		}
	}
	for i, name := range modules {
		modules[i] = fmt.Sprintf("%s (for %s)", name, strings.Join(neededBy[name], " and "))
	}
	if len(modules) > 0 {
		texts = append(texts, modules.Error())
	}
	return strings.Join(texts, "; ")
}

func (fs Failures) Unwrap() []error {
	var errs []error
	for _, f := range fs {
		errs = append(errs, f)
	}
	return errs
}

// Remedy says what to do when these are all the backends that were allowed.
func (fs Failures) Remedy() string {
	_, lacksModules := errors.AsType[MissingModules](fs)
	triedNftables := slices.ContainsFunc(fs, func(f Failure) bool { return f.Backend == netfilter.Nftables })
	switch {
	case lacksModules:
		return "load what one backend lacks with modprobe on the node, after installing the kernel's package of modules if modprobe finds none"
	case errors.Is(fs, exec.ErrNotFound) && !triedNftables:
		return "install iptables, or use the nftables backend, which needs no program"
	case errors.Is(fs, detect.ErrNotSeen) && !triedNftables:
		return "use the nftables backend, which needs no program, or look in the node's audit log for what SELinux denied iptables"
	case !triedNftables:
		return "let the backend be chosen, so that the others are tried too"
	}
	return "`install-cni doctor` in the node's istio-cni-node pod tries each backend in an empty namespace, which tells the node's faults from the pod's"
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
