// Package plugin is the istio-cni chained plugin: the CNI verbs, and how they learn about their pod.
// A mesh pod is captured or refused; any other pod, and every deletion, gets through.
package plugin

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/logging/printable"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// rulesTimeout ends a hung iptables before the kubelet gives up on the sandbox and hides our message.
const rulesTimeout = time.Minute

// Versions are the CNI versions that the plugin speaks.
func Versions() version.PluginInfo {
	return version.PluginSupports("0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
}

// Funcs returns the verbs for skel. ADD writes its result to stdout.
//
// The rules go with the pod's namespace, so GC has nothing to do, and DEL only tells an agent that is in
// ambient mode. STATUS always succeeds: a failure would mark the whole node NotReady, and plain pods do not
// need the agent.
func Funcs(stdout io.Writer) skel.CNIFuncs {
	nothing := func(*skel.CmdArgs) error { return nil }
	return skel.CNIFuncs{
		Add:   func(args *skel.CmdArgs) error { return add(args, stdout) },
		Check: check,
		Del:   del,
		GC:    nothing, Status: nothing,
	}
}

func add(args *skel.CmdArgs, stdout io.Writer) error {
	start := time.Now()
	c, err := newCall(args)
	if err != nil {
		return err
	}
	defer c.agent.Close()
	result, err := c.result()
	if err != nil {
		return err
	}
	if c.entry.Backstop && c.hasRules() {
		_, err = stdout.Write(result)
		return err
	}
	report := agentapi.Report{Pod: c.pod, Netns: args.Netns, DropIn: c.entry.Type == netconf.DropInType && !c.entry.Backstop}
	if c.entry.AmbientEnabled {
		report.Addrs = c.addrs()
	}
	if err = c.capture(&report); err != nil {
		report.Result, report.Reason = agentapi.Failed, err.Error()
	}
	report.Duration = time.Since(start)
	c.send(report)
	if err != nil {
		return c.refusal(err)
	}
	_, err = stdout.Write(result)
	return err
}

// hasRules reports whether an earlier plugin has captured the pod, in either mode. In doubt it says no, and
// the pod is then captured or refused as any other.
func (c *call) hasRules() bool {
	var held []dataplane.Held
	err := c.inPod(func(ctx context.Context, netns *dataplane.Namespace) (err error) {
		held, err = netns.Read(ctx)
		return err
	})
	return err == nil && len(held) > 0
}

func (c *call) capture(report *agentapi.Report) error {
	decision, err := c.decide()
	report.Result, report.Reason, report.Step, report.Ambient = agentapi.Skipped, decision.Reason, decision.step, decision.ambient
	if err != nil {
		return err
	}
	if !decision.Capture {
		c.noteSkipped()
		if decision.ambient {
			report.Result = agentapi.Captured
			report.Backend, err = c.enrol()
		}
		return err
	}
	backend, err := c.entry.ChosenBackend()
	if err != nil {
		return coded{types.ErrInvalidNetworkConfig, err}
	}
	if backend != netfilter.Nftables {
		go prepareToStartPrograms()
	}
	return c.inPod(func(ctx context.Context, netns *dataplane.Namespace) error {
		options := dataplane.Options{
			Backends: []netfilter.Backend{backend}, NodeWide: true, Memory: dataplane.Memory(c.entry.BackendsPath()),
			// If the pod's settings have changed since an earlier ADD, it gets what it asks for now.
			Existing:            dataplane.ReplaceIfDifferent,
			AwaitLoopbackPlugin: true,
			Note:                true,
		}
		applied, err := netns.Apply(ctx, wanted(decision.Decision), options)
		report.Result, report.Backend, report.PassedOver = agentapi.Captured, string(applied.Backend), applied.PassedOver.Strings()
		if applied.HostChoice {
			report.HostBackend = report.Backend
		}
		return err
	})
}

// prepareToStartPrograms has package os make its test of the kernel now, which takes a fork, and not when the
// pod is waiting for iptables to start.
func prepareToStartPrograms() {
	if self, err := os.FindProcess(os.Getpid()); err == nil {
		_ = self.Release() // it fails only on Windows
	}
}

// wanted keeps IPv6 captured, because the runtime may call again after another plugin has given the pod more addresses.
func wanted(decision sidecar.Decision) dataplane.Wanted {
	return dataplane.Sidecar{Config: decision.Config, KeepIPv6: true}
}

func (c *call) inPod(fn func(context.Context, *dataplane.Namespace) error) error {
	netns, err := dataplane.Open(c.netns)
	if err != nil {
		return coded{types.ErrInvalidNetNS, err}
	}
	defer netns.Close()
	if netns.IsOwn() { // skel finds this out too, but only afterwards
		return coded{types.ErrInvalidNetNS, remedy.New(c.netns+" is the node's own network namespace", "CNI_NETNS must name the pod's")}
	}
	ctx, cancel := context.WithTimeout(context.Background(), rulesTimeout)
	defer cancel()
	return fn(ctx, netns)
}

// coded is an error with its CNI code.
type coded struct {
	code uint
	error
}

func (c coded) Unwrap() error { return c.error }

// refusal puts everything in the message, since not every runtime shows the details.
func (c *call) refusal(err error) error {
	withCode := coded{code: types.ErrInternal}
	errors.As(err, &withCode)
	return types.NewError(withCode.code, printable.Sprintf("istio-cni: pod %v: %v", c.pod, err), "")
}
