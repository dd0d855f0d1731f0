package netfilter

import (
	"fmt"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// Backend is a part of the kernel that can hold a pod's rules, or a setting that chooses among those
// parts. Its text appears in flags, logs, JSON output and the plugin's reports.
type Backend string

// The backends that hold rules.
const (
	IptablesNFT    Backend = "iptables-nft"
	IptablesLegacy Backend = "iptables-legacy"
	Nftables       Backend = "nftables"
	// IstioNftables is only ever found, never chosen. It is the inet tables in which Istio keeps a
	// sidecar's rules. They count as capture, but use expressions that we cannot read or compare.
	IstioNftables Backend = "istio-nftables"
)

// The settings that leave a choice.
const (
	// Auto is the first of IptablesNFT, IptablesLegacy and Nftables that works. So is the empty string.
	Auto Backend = "auto"
	// Iptables is the first flavour of iptables that works.
	Iptables Backend = "iptables"
)

// ParseBackend reads a backend's name.
func ParseBackend(text string) (Backend, error) {
	switch b := Backend(strings.ToLower(strings.TrimSpace(text))); b {
	case "", Auto:
		return Auto, nil
	case Iptables, IptablesNFT, IptablesLegacy, Nftables:
		return b, nil
	}
	return "", remedy.Wrap(fmt.Errorf("%q is not a backend", text), "write auto, iptables or nftables")
}

// ParseFlavor reads the value of FORCE_IPTABLES_BINARY. The empty string forces nothing, and gives Auto.
func ParseFlavor(text string) (Backend, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "":
		return Auto, nil
	case "nft":
		return IptablesNFT, nil
	case "legacy":
		return IptablesLegacy, nil
	}
	return "", remedy.Wrap(fmt.Errorf("%q is not a flavour of iptables", text), "write legacy or nft")
}

// Candidates lists the backends that a setting allows, in the order to try them.
func (b Backend) Candidates() []Backend {
	switch b {
	case "", Auto:
		return []Backend{IptablesNFT, IptablesLegacy, Nftables}
	case Iptables:
		return []Backend{IptablesNFT, IptablesLegacy}
	}
	return []Backend{b}
}

// IsIptablesFlavor reports whether this is IptablesNFT or IptablesLegacy.
func (b Backend) IsIptablesFlavor() bool { return b == IptablesNFT || b == IptablesLegacy }
