package repair

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/podcache"
	"github.com/mesh-capture/istio-cni/internal/podnet"
	"github.com/mesh-capture/istio-cni/internal/sandbox"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// errHasRules means that the plugin captured the pod while we waited for its lock.
var errHasRules = errors.New("the pod is captured already")

// stateOf is Unknown until the primary CNI has given the pod an address, on which its rules depend.
func stateOf(box *sandbox.Sandbox, config capture.Config) (State, error) {
	netns, err := podnet.Open(box.Path())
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
func addCapture(ctx context.Context, box *sandbox.Sandbox, config capture.Config, backends []podnet.Backend) (podnet.Backend, error) {
	netns, err := podnet.Open(box.Path())
	if err != nil {
		return "", err
	}
	defer netns.Close()
	var result podnet.Result
	for _, backend := range backends {
		if result, err = netns.Apply(ctx, config, podnet.Options{Backend: backend, Existing: podnet.Keep}); err == nil {
			break
		}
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

// backends follows the plugin's reports, because this container's programs are not the host's, and the
// plugin must be able to check what we write. Until there is one it prefers nftables, which needs no program.
func (c *Controller) backends(pod *podcache.Pod) []podnet.Backend {
	c.mu.Lock()
	reported := c.hostBackend
	c.mu.Unlock()
	switch wanted := c.config.Backend; {
	case wanted == podnet.Nftables, pod.UserNamespace:
		return []podnet.Backend{podnet.Nftables}
	case reported == podnet.IptablesNFT, reported == podnet.IptablesLegacy:
		return []podnet.Backend{reported}
	case wanted == podnet.Iptables:
		return []podnet.Backend{wanted}
	}
	return []podnet.Backend{podnet.Nftables, podnet.Iptables}
}
