// Package netfilter names the two things that every piece of rule handling depends on: the policy
// that a set of rules belongs to, and the backend that holds them. The packages below it find rules
// in the kernel (detect), write and read them (iptables, nftables), and bring them to a wanted state (converge).
package netfilter

import (
	"fmt"
	"net/netip"

	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Policy is one way of capturing a pod, described by the names that it takes in the pod's namespace.
// Whatever lists, replaces or removes rules is given a Policy, and touches only what that one owns.
//
// The names are Istio's, so that either implementation can take over from the other, and running pods
// carry them, so they never change. There is one value for each policy; compare the pointers.
type Policy struct {
	Name string
	// Owns reports whether a chain is this policy's. Both policies have a chain called ISTIO_OUTPUT,
	// so only package detect can say whose a live one is.
	Owns func(capture.ChainName) bool
	// Hooks are the built-in chains from which it jumps to its own.
	Hooks []capture.ChainName
	// LoopbackAddrs are the addresses that it may add to lo.
	LoopbackAddrs []netip.Addr

	// TablePrefix, followed by raw, mangle or nat, names its nftables tables.
	TablePrefix string
	// Inet is true if each of those is one inet table for both families, and false for an ip and an ip6 table.
	Inet bool
	// nftablesChains lists the chains that have another name on nftables than on iptables.
	nftablesChains map[capture.ChainName]string

	// howToLeave is the remedy for someone who finds this policy's rules in the way.
	howToLeave string
}

// The ambient policy's chains.
const (
	AmbientPrerouting capture.ChainName = "ISTIO_PRERT"
	AmbientOutput     capture.ChainName = "ISTIO_OUTPUT"
)

var (
	// Sidecar sends a pod's traffic to the proxy that runs in it. capture.Rules makes its rules.
	Sidecar = &Policy{
		Name:          "sidecar",
		Owns:          capture.ChainName.Ours,
		Hooks:         []capture.ChainName{capture.Prerouting, capture.Output},
		LoopbackAddrs: []netip.Addr{capture.IPv6.Passthrough()},
		TablePrefix:   "istio-proxy-",
		howToLeave:    "recreate the pod without its sidecar",
	}

	// Ambient sends a pod's traffic to the sockets that the node's ztunnel opens in it.
	Ambient = &Policy{
		Name:        "ambient",
		Owns:        func(chain capture.ChainName) bool { return chain == AmbientPrerouting || chain == AmbientOutput },
		Hooks:       []capture.ChainName{capture.Prerouting, capture.Output},
		TablePrefix: "istio-ambient-",
		Inet:        true,
		nftablesChains: map[capture.ChainName]string{
			capture.Prerouting: "prerouting", capture.Output: "output",
			AmbientPrerouting: "istio-prerouting", AmbientOutput: "istio-output",
		},
		howToLeave: "label the pod istio.io/dataplane-mode=none, so that the agent that enrolled it removes them, or else recreate the pod",
	}

	// Policies lists them all.
	Policies = []*Policy{Sidecar, Ambient}
)

func (p *Policy) String() string { return p.Name }

// NftablesChain returns the name that a chain has on nftables. Rules always use the iptables name.
func (p *Policy) NftablesChain(chain capture.ChainName) string {
	if name, renamed := p.nftablesChains[chain]; renamed {
		return name
	}
	return string(chain)
}

// ChainFromNftables is the reverse of NftablesChain.
func (p *Policy) ChainFromNftables(name string) capture.ChainName {
	for chain, renamed := range p.nftablesChains {
		if renamed == name {
			return chain
		}
	}
	return capture.ChainName(name)
}

// OtherPolicyError is the refusal to act on a namespace that has another policy's rules. Two policies
// cannot work in one pod, and to remove the chain that they share would leave half of the other in force.
type OtherPolicyError struct {
	Found, Wanted *Policy
	Backend       Backend
}

func (e *OtherPolicyError) Error() string { return e.Unwrap().Error() }

// Unwrap returns the error's text as a *remedy.Error.
func (e *OtherPolicyError) Unwrap() error {
	return remedy.New(fmt.Sprintf("the pod has %v rules (on %s), and only %v rules are handled here, so nothing was changed",
		e.Found, e.Backend, e.Wanted), e.Found.howToLeave)
}
