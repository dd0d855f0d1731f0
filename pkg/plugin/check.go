package plugin

import (
	"context"

	"github.com/containernetworking/cni/pkg/skel"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

func check(args *skel.CmdArgs) error {
	c, err := newCall(args)
	if err != nil {
		return err
	}
	defer c.agent.Close()
	decision, _, err := c.decide()
	if err == nil && decision.Capture {
		err = c.inPod(func(ctx context.Context, netns *dataplane.Namespace) error {
			if _, err := netns.Check(ctx, wanted(decision)); err != nil {
				return remedy.Wrap(err, "`istio-iptables inspect %v` in the istio-cni-node pod shows them, and recreating the pod restores them", c.pod)
			}
			return nil
		})
	}
	if err != nil {
		return c.refusal(err)
	}
	return nil
}
