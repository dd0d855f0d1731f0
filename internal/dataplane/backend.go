package dataplane

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
	"github.com/mesh-capture/istio-cni/pkg/iptables"
	"github.com/mesh-capture/istio-cni/pkg/nftables"
)

// Backend is a way to hold the rules, or a choice among them.
type Backend string

// The backends.
const (
	// Auto is the first of IptablesNFT, IptablesLegacy and Nftables that works. So is the empty string.
	Auto Backend = "auto"
	// Iptables is the first flavour that works; a pod in a user namespace gets Nftables.
	Iptables       Backend = "iptables"
	IptablesNFT            = Backend(detect.IptablesNFT)
	IptablesLegacy         = Backend(detect.IptablesLegacy)
	Nftables               = Backend(detect.Nftables)
	// IstioNftables is only ever found: Istio's own tables, which count as capture but cannot be compared.
	IstioNftables = Backend(detect.IstioNftables)
)

// ParseBackend reads a backend's name.
func ParseBackend(text string) (Backend, error) {
	switch b := Backend(strings.ToLower(strings.TrimSpace(text))); b {
	case "", Auto:
		return Auto, nil
	case Iptables, IptablesNFT, IptablesLegacy, Nftables:
		return b, nil
	}
	return "", fmt.Errorf("%q is not a backend; write auto, iptables or nftables", text)
}

// candidates lists the backends to try in a namespace with no rules.
func (b Backend) candidates(userNamespace bool) ([]Backend, error) {
	flavor := b == IptablesNFT || b == IptablesLegacy
	switch {
	case userNamespace && flavor:
		return nil, errors.New("the pod has its own user namespace, where iptables cannot match the proxy's UID from outside; use nftables, or let the backend be chosen")
	case userNamespace, b == Nftables:
		return []Backend{Nftables}, nil
	case flavor:
		return []Backend{b}, nil
	case b == Iptables:
		return []Backend{IptablesNFT, IptablesLegacy}, nil
	}
	return []Backend{IptablesNFT, IptablesLegacy, Nftables}, nil
}

type driver interface {
	Create(context.Context, capture.Ruleset) error
	Apply(context.Context, capture.Ruleset) (bool, error)
	Reconcile(context.Context, capture.Ruleset) (bool, error)
	Check(context.Context, capture.Ruleset) error
	Remove(context.Context) (bool, error)
	Read(context.Context) (capture.Ruleset, error)
}

func (b Backend) driver() driver {
	switch b {
	case IptablesNFT:
		return iptables.Backend{Flavor: iptables.NFT}
	case IptablesLegacy:
		return iptables.Backend{Flavor: iptables.Legacy}
	}
	return nftables.Backend{}
}

// holders lists the backends that have capture chains. One whose rules are in use comes first, then
// one that this host is likeliest to be able to drive.
func holders(tables []detect.Table) []Backend {
	var inUse, idle []Backend
	for _, b := range []Backend{IstioNftables, Nftables, IptablesNFT, IptablesLegacy} {
		own := slices.DeleteFunc(slices.Clone(tables), func(t detect.Table) bool { return Backend(t.Place) != b })
		if slices.ContainsFunc(own, func(t detect.Table) bool { return len(t.Hooked) > 0 }) {
			inUse = append(inUse, b)
		} else if len(own) > 0 {
			idle = append(idle, b)
		}
	}
	return append(inUse, idle...)
}

// capturing returns the backend whose rules are hooked in wherever the wanted rules need to be.
func capturing(tables []detect.Table, config capture.Config, families []capture.Family) (Backend, bool) {
	for _, b := range holders(tables) {
		hooked := func(family capture.Family, chain capture.ChainName, names ...capture.TableName) bool {
			return slices.ContainsFunc(tables, func(t detect.Table) bool {
				return Backend(t.Place) == b && (t.Family == family || b == IstioNftables) &&
					slices.Contains(names, t.Name) && slices.Contains(t.Hooked, chain)
			})
		}
		inbound := capture.NAT
		if config.Mode == capture.ModeTProxy {
			inbound = capture.Mangle
		}
		if !slices.ContainsFunc(families, func(f capture.Family) bool {
			return !hooked(f, capture.Output, capture.NAT) ||
				b != IstioNftables && !config.InboundPorts.None() && !hooked(f, capture.Prerouting, inbound)
		}) {
			return b, true
		}
	}
	return "", false
}
