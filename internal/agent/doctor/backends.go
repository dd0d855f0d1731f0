package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/dataplane/probe"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const (
	probeTimeout  = 5 * time.Second
	kernelModules = "load the kernel's nf_tables, nft_chain_nat, nft_redir and nft_compat modules, or its iptable_nat, xt_REDIRECT and xt_owner"
)

// trial is a real capture with one backend.
type trial struct {
	backend netfilter.Backend
	err     error
}

// trials is nil if this container may not make a namespace, and is otherwise in the plugin's order of choice.
type trials []trial

const noTrials = "this container may not make a network namespace; repair.repairPods=true grants NET_ADMIN, NET_RAW and SYS_ADMIN"

func tryBackends(ctx context.Context) trials {
	var done trials
	for _, backend := range netfilter.Auto.Candidates() {
		// A trial would load the legacy modules on a node that has no use for them.
		if backend == netfilter.IptablesLegacy && done[0].err == nil && !exists("/proc/net/ip_tables_names") {
			continue
		}
		result, err := tryCapture(ctx, backend)
		switch {
		case len(result.PassedOver) > 0:
			err = result.PassedOver[0].Err
		case errors.Is(err, os.ErrPermission):
			return nil
		}
		done = append(done, trial{backend, err})
	}
	return done
}

// tryCapture captures a default pod in a temporary namespace, as the plugin would with these backends.
// With this process standing in for the proxy, a backend passes only if it redirects a real connection.
func tryCapture(ctx context.Context, backends ...netfilter.Backend) (dataplane.Result, error) {
	config, err := sidecar.Settings(mesh.Pod{})
	if err != nil {
		return dataplane.Result{}, err
	}
	config.ProxyUIDs = []uint32{uint32(os.Geteuid())}
	netns, err := dataplane.Temporary()
	if err != nil {
		return dataplane.Result{}, err
	}
	defer netns.Close()
	ctx, cancel := context.WithTimeout(ctx, time.Duration(len(backends))*2*probeTimeout)
	defer cancel()
	return netns.Apply(ctx, dataplane.Sidecar{Config: config}, dataplane.Options{Backends: backends, Probe: func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		return probe.Probe(ctx, config, capture.IPv4, probe.DefaultPort)
	}})
}

func kernelBackends(tried trials) Check {
	if tried == nil {
		return skip(noTrials)
	}
	var works, faults []string
	for _, t := range tried {
		if t.err == nil {
			works = append(works, string(t.backend))
		} else {
			faults = append(faults, fmt.Sprintf("%s (%v)", t.backend, t.err))
		}
	}
	switch {
	case len(works) == 0:
		return fail("no backend works: "+strings.Join(faults, ", "), kernelModules)
	case len(faults) > 0:
		return pass("the kernel supports %s, but not %s", strings.Join(works, ", "), strings.Join(faults, ", "))
	}
	return pass("the kernel supports %s", strings.Join(works, ", "))
}

// offers reports whether the plugin, which runs the node's own programs, could use a backend.
func (h host) offers(backend netfilter.Backend) bool {
	if backend == netfilter.Nftables || h.root == "" || h.hasProgram(string(backend)+"-restore") {
		return true
	}
	// Before 1.8 there was one flavour, with no name.
	return backend == netfilter.IptablesLegacy && h.hasProgram("iptables-restore") && !h.hasProgram("iptables-nft-restore")
}

func (c Config) hostBackends(h host) Check {
	if h.root == "" {
		return skip("the node's programs cannot be seen; repair.repairPods=true mounts its /proc")
	}
	var flavours []string
	for _, backend := range []netfilter.Backend{netfilter.IptablesNFT, netfilter.IptablesLegacy} {
		if h.offers(backend) {
			flavours = append(flavours, string(backend))
		}
	}
	switch {
	case len(flavours) > 0:
		return pass("the node has %s; nftables needs no program", strings.Join(flavours, " and "))
	case c.Backend == netfilter.Iptables:
		return fail("the backend is iptables, which the node does not have", "set backend=auto or backend=nftables, or install iptables on the node")
	}
	return pass("the node has no iptables; nftables needs no program")
}

// capture reports on the backend that the plugin would end up with.
func (c Config) capture(ctx context.Context, h host, tried trials) Check {
	if tried == nil {
		return skip(noTrials)
	}
	wanted := c.Backend
	usable := slices.DeleteFunc(wanted.Candidates(), func(b netfilter.Backend) bool { return !h.offers(b) })
	reason := ""
	if len(usable) > 0 {
		result, err := tryCapture(ctx, usable...)
		if err == nil {
			return pass("a connection in a throwaway namespace was redirected to the proxy's port by %s", result.Backend)
		}
		cause, _ := remedy.Split(err)
		reason = ": " + cause
	}
	if wanted != netfilter.Auto {
		return fail(fmt.Sprintf("backend %s captures nothing on this node%s", wanted, reason), "set backend=auto")
	}
	return fail("no backend that the node offers captures a connection"+reason, kernelModules)
}
