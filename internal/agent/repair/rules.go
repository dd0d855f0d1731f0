package repair

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// errHasRules means that the plugin captured the pod while we waited for its lock.
var errHasRules = errors.New("the pod is captured already")

// stateOf is Unknown until the primary CNI has given the pod an address, on which its rules depend.
func stateOf(sandbox *procscan.Sandbox, config capture.Config) (State, error) {
	netns, err := dataplane.Open(sandbox.Path())
	if err != nil {
		return Unknown, err
	}
	defer netns.Close()
	_, captured, err := netns.Captured(dataplane.Sidecar{Config: config})
	if err != nil {
		return Unknown, err
	}
	if captured {
		return Captured, nil
	}
	addrs, err := netns.Addrs()
	if !slices.ContainsFunc(addrs, netip.Addr.IsGlobalUnicast) {
		return Unknown, err
	}
	return Uncaptured, nil
}

// addCapture writes the rules with the first backend that can, and reads them back.
func addCapture(ctx context.Context, sandbox *procscan.Sandbox, config capture.Config, choice backendChoice, log *slog.Logger) (netfilter.Backend, error) {
	netns, err := dataplane.Open(sandbox.Path())
	if err != nil {
		return "", err
	}
	defer netns.Close()
	options := dataplane.Options{Backends: choice.backends(), Existing: dataplane.Keep, ReadBack: true}
	result, err := netns.Apply(ctx, dataplane.Sidecar{Config: config}, options)
	result.PassedOver.Log(log)
	if err == nil && !result.Changed {
		err = errHasRules
	}
	return result.Backend, err
}

// backendChoice is what repair knows about which backend to use.
type backendChoice struct {
	// configured is the agent's setting, and reported is what the plugin last used for an ordinary pod.
	configured, reported netfilter.Backend
	userNamespace        bool
}

// backends obeys a setting that leaves no choice. Otherwise it follows the plugin's reports, because this
// container's programs are not the host's, and the plugin must be able to check what we write. Until there
// is a report it prefers nftables, which needs no program.
func (c backendChoice) backends() []netfilter.Backend {
	switch {
	case c.configured == netfilter.Nftables, c.userNamespace:
		return []netfilter.Backend{netfilter.Nftables}
	case c.configured.IsIptablesFlavor():
		return []netfilter.Backend{c.configured}
	case c.reported.IsIptablesFlavor():
		return []netfilter.Backend{c.reported}
	case c.configured == netfilter.Iptables:
		return []netfilter.Backend{netfilter.Iptables}
	}
	return []netfilter.Backend{netfilter.Nftables, netfilter.Iptables}
}
