package repair

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// errHasRules means that the plugin captured the pod while we waited for its lock.
var errHasRules = errors.New("the pod is captured already")

// stateOf is Unknown until the primary CNI has given the pod an address, on which its rules depend.
func stateOf(box *procscan.Sandbox, config capture.Config) (State, error) {
	netns, err := dataplane.Open(box.Path())
	if err != nil {
		return Unknown, err
	}
	defer netns.Close()
	switch _, captured, err := netns.Captured(config); {
	case err != nil:
		return Unknown, err
	case captured:
		return Captured, nil
	}
	addrs, err := netns.Addrs()
	if !slices.ContainsFunc(addrs, netip.Addr.IsGlobalUnicast) {
		return Unknown, err
	}
	return Uncaptured, nil
}

// addCapture writes the rules with the first backend that can, and reads them back.
func addCapture(ctx context.Context, box *procscan.Sandbox, config capture.Config, choice backendChoice, log *slog.Logger) (dataplane.Backend, error) {
	netns, err := dataplane.Open(box.Path())
	if err != nil {
		return "", err
	}
	defer netns.Close()
	var result dataplane.Result
	for _, backend := range choice.backends() {
		if result, err = netns.Apply(ctx, config, dataplane.Options{Backend: backend, Existing: dataplane.Keep}); err == nil {
			break
		}
		log.Info("a backend was passed over", "backend", backend, "reason", err)
	}
	switch {
	case err != nil:
		return "", err
	case !result.Changed:
		return "", errHasRules
	}
	if _, err := netns.Check(ctx, config); err != nil {
		// Not wrapped: a Mismatch here is our failure, not rules that were there before.
		return "", fmt.Errorf("they did not read back as written: %s", err.Error())
	}
	return result.Backend, nil
}

// backendChoice is what repair knows about which backend to use.
type backendChoice struct {
	// configured is the agent's setting, and reported is what the plugin last used for an ordinary pod.
	configured, reported dataplane.Backend
	userNamespace        bool
}

// backends follows the plugin's reports, because this container's programs are not the host's, and the
// plugin must be able to check what we write. Until there is one it prefers nftables, which needs no program.
func (c backendChoice) backends() []dataplane.Backend {
	switch wanted, reported := c.configured, c.reported; {
	case wanted == dataplane.Nftables, c.userNamespace:
		return []dataplane.Backend{dataplane.Nftables}
	case reported == dataplane.IptablesNFT, reported == dataplane.IptablesLegacy:
		return []dataplane.Backend{reported}
	case wanted == dataplane.Iptables:
		return []dataplane.Backend{wanted}
	}
	return []dataplane.Backend{dataplane.Nftables, dataplane.Iptables}
}
