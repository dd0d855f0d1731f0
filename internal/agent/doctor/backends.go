package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/dataplane/probe"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const (
	probePort     = 15002
	kernelModules = "load the kernel's nf_tables, nft_chain_nat, nft_redir and nft_compat modules, or its iptable_nat, xt_REDIRECT and xt_owner"
)

// trial is a real capture with one backend.
type trial struct {
	backend dataplane.Backend
	err     error
}

// trials is nil if this container may not make a namespace, and is otherwise in the plugin's order of choice.
type trials []trial

const noTrials = "this container may not make a network namespace; repair.repairPods=true grants NET_ADMIN, NET_RAW and SYS_ADMIN"

func tryBackends(ctx context.Context) trials {
	var done trials
	for _, backend := range []dataplane.Backend{dataplane.IptablesNFT, dataplane.IptablesLegacy, dataplane.Nftables} {
		// A trial would load the legacy modules on a node that has no use for them.
		if backend == dataplane.IptablesLegacy && done[0].err == nil && !exists("/proc/net/ip_tables_names") {
			continue
		}
		netns, err := throwaway()
		if errors.Is(err, os.ErrPermission) {
			return nil
		} else if err == nil {
			err = tryCapture(ctx, netns, backend)
			netns.Close()
		}
		done = append(done, trial{backend, err})
	}
	return done
}

// throwaway makes a network namespace that goes when it is closed.
func throwaway() (*dataplane.Namespace, error) {
	var file *os.File
	made := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends here
		err := unix.Unshare(unix.CLONE_NEWNET)
		if err == nil {
			err = netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
		}
		if err == nil {
			file, err = os.Open("/proc/thread-self/ns/net")
		}
		made <- err
	}()
	if err := <-made; err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	defer file.Close()
	return dataplane.Open(fmt.Sprintf("/proc/self/fd/%d", file.Fd()))
}

// tryCapture writes a default pod's rules, with this process as the proxy, and sends a connection through them.
func tryCapture(ctx context.Context, netns *dataplane.Namespace, backend dataplane.Backend) error {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	config, err := sidecar.Settings(mesh.Pod{})
	if err != nil {
		return err
	}
	config.ProxyUIDs = []uint32{uint32(os.Geteuid())}
	if _, err := netns.Apply(ctx, config, dataplane.Options{Backend: backend}); err != nil {
		return err
	}
	return netns.Do(func() error { return probe.Probe(ctx, config, capture.IPv4, probePort) })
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
func (h host) offers(backend dataplane.Backend) bool {
	if backend == dataplane.Nftables || h.root == "" || h.hasProgram(string(backend)+"-restore") {
		return true
	}
	// Before 1.8 there was one flavour, with no name.
	return backend == dataplane.IptablesLegacy && h.hasProgram("iptables-restore") && !h.hasProgram("iptables-nft-restore")
}

func (c Config) hostBackends(h host) Check {
	if h.root == "" {
		return skip("the node's programs cannot be seen; repair.repairPods=true mounts its /proc")
	}
	var flavours []string
	for _, backend := range []dataplane.Backend{dataplane.IptablesNFT, dataplane.IptablesLegacy} {
		if h.offers(backend) {
			flavours = append(flavours, string(backend))
		}
	}
	switch {
	case len(flavours) > 0:
		return pass("the node has %s; nftables needs no program", strings.Join(flavours, " and "))
	case c.Repair.Backend == dataplane.Iptables:
		return fail("the backend is iptables, which the node does not have", "set backend=auto or backend=nftables, or install iptables on the node")
	}
	return pass("the node has no iptables; nftables needs no program")
}

// capture reports on the backend that the plugin would end up with.
func (c Config) capture(h host, tried trials) Check {
	if tried == nil {
		return skip(noTrials)
	}
	wanted := c.Repair.Backend
	for _, t := range tried {
		allowed := wanted == dataplane.Auto || (wanted == dataplane.Nftables) == (t.backend == dataplane.Nftables)
		if allowed && h.offers(t.backend) && t.err == nil {
			return pass("a connection in a throwaway namespace was redirected to the proxy's port by %s", t.backend)
		}
	}
	if wanted != dataplane.Auto {
		return fail(fmt.Sprintf("backend %s captures nothing on this node", wanted), "set backend=auto")
	}
	return fail("no backend that the node offers captures a connection", kernelModules)
}
