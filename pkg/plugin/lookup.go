package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/cni/podlookup"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const (
	// The pause between two requests to the API server doubles from firstBackoff to maxBackoff.
	firstBackoff, maxBackoff = 50 * time.Millisecond, time.Second
	// firstAttemptTimeout is short so that a dead server behind a load balancer does not use up the
	// deadline. It doubles each time that it expires, so a server that is only slow gets to answer.
	firstAttemptTimeout = 2500 * time.Millisecond
)

var errAmbient = remedy.New("the istio-cni entry has ambient_enabled: true, but this plugin supports only sidecars",
	"set ambient.enabled=false in the chart's values")

// decide works out whether to capture the pod, and with what settings. It tries its sources from the
// cheapest up (CNI_ARGS, the runtime's annotations, the agent, the API server), and returns the last one used.
func (c *call) decide() (sidecar.Decision, agentapi.Step, error) {
	if reason := c.skipByArgs(); reason != "" {
		return sidecar.Decision{Reason: reason}, agentapi.StepArgs, nil
	}
	if c.entry.AmbientEnabled { // an ambient pod has no sidecar, so it would be mistaken for a pod outside the mesh
		return sidecar.Decision{}, agentapi.StepArgs, coded{types.ErrUnsupportedField, errAmbient}
	}
	reason, certain := sidecar.SkipByAnnotations(c.annotations)
	if certain {
		return sidecar.Decision{Reason: reason}, agentapi.StepAnnotations, nil
	}
	cached := c.askAgent()
	// Nearly every such pod does have istio-init, and must start with no agent and no API server.
	if reason != "" && cached == nil {
		return sidecar.Decision{Reason: reason}, agentapi.StepAnnotations, nil
	}
	pod, step, err := c.currentPod(cached)
	if err != nil {
		return sidecar.Decision{}, step, err
	}
	decision, err := sidecar.Decide(pod)
	if err != nil {
		return decision, step, coded{types.ErrInvalidNetworkConfig, err}
	}
	if _, hasProxy := pod.Container(sidecar.ProxyContainer); hasProxy {
		c.hasProxy = true
	}
	return decision, step, nil
}

// skipByArgs returns the reason to leave the pod alone if its name or namespace gives one, or else "".
func (c *call) skipByArgs() string {
	switch {
	case c.pod.Namespace == "" || c.pod.Name == "":
		return "it is not a Kubernetes pod"
	case slices.Contains(c.entry.ExcludeNamespaces, c.pod.Namespace):
		return "its namespace is excluded"
	case c.pod.Namespace == c.entry.PodNamespace && strings.HasPrefix(c.pod.Name, netconf.AgentPodPrefix):
		return "it is the node agent"
	}
	return ""
}

// askAgent returns the agent's copy of the pod, or nil if it has none or does not answer.
func (c *call) askAgent() *mesh.Pod {
	pod, err := c.agent.Pod(c.pod)
	if err != nil || !pod.Is(c.pod.UID) {
		return nil
	}
	return &pod
}

// currentPod returns the agent's copy of the pod or, if that is nil, the API server's, within
// pod_lookup_timeout. Either copy comes from a cache, and so do the runtime's annotations. Where the
// two disagree either may be the older, so the API server's latest settles it.
func (c *call) currentPod(cached *mesh.Pod) (mesh.Pod, agentapi.Step, error) {
	timeout, err := c.entry.Timeout()
	if err != nil {
		return mesh.Pod{}, agentapi.StepArgs, coded{types.ErrInvalidNetworkConfig, err}
	}
	if cached != nil && sidecar.Agrees(*cached, c.annotations) {
		return *cached, agentapi.StepAgent, nil
	}
	ctx, cancel := context.WithDeadline(context.Background(), c.started.Add(timeout))
	defer cancel()
	mustWait := func(question string, err error) error {
		return coded{types.ErrTryAgainLater, fmt.Errorf("cannot tell within %v %s, so it must wait: %w", timeout, question, err)}
	}

	if cached == nil {
		pod, err := c.askAPIServer(ctx, podlookup.Get)
		if err != nil {
			return pod, agentapi.StepAPIServer, mustWait("whether it is in the mesh", err)
		}
		if sidecar.Agrees(pod, c.annotations) {
			return pod, agentapi.StepAPIServer, nil
		}
	}
	pod, err := c.askAPIServer(ctx, podlookup.GetLatest)
	if err != nil {
		err = mustWait("which of two versions of its annotations is the newer", err)
	}
	return pod, agentapi.StepAPIServer, err
}

// podGetter is podlookup.Get or podlookup.GetLatest.
type podGetter func(ctx context.Context, kubeconfig string, ref agentapi.PodRef) (mesh.Pod, error)

// askAPIServer retries until it has the pod or ctx's deadline passes. It never asks again sooner than
// a Retry-After header allows, and gives up at once if that would be after the deadline.
func (c *call) askAPIServer(ctx context.Context, get podGetter) (mesh.Pod, error) {
	deadline, _ := ctx.Deadline()
	attemptTimeout := firstAttemptTimeout
	var cause error
	for backoff := firstBackoff; ; backoff = min(2*backoff, maxBackoff) {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		pod, err := get(attempt, c.entry.Kubeconfig, c.pod)
		if attempt.Err() != nil {
			attemptTimeout *= 2
		}
		cancel()
		if err == nil {
			return pod, nil
		}
		// If the deadline cut this attempt short, the one before it says more about what is wrong.
		if cause == nil || ctx.Err() == nil {
			cause = err
		}

		wait := backoff
		if refusal, ok := errors.AsType[*podlookup.Refusal](err); ok && refusal.RetryAfter > 0 {
			if refusal.RetryAfter >= time.Until(deadline) {
				return mesh.Pod{}, overloaded(refusal)
			}
			wait = max(wait, refusal.RetryAfter)
		}
		select {
		case <-ctx.Done():
			return mesh.Pod{}, cause
		case <-time.After(wait):
		}
	}
}

// overloaded is the error for a Retry-After that ends after the lookup's deadline.
func overloaded(refusal *podlookup.Refusal) error {
	return remedy.Wrap(
		fmt.Errorf("the API server answered %s and asked for a pause of %v, which would pass that deadline", refusal.Status, refusal.RetryAfter),
		"it is overloaded or restarting: if that lasts, reduce its load, or give the istio-cni service account a higher priority with a FlowSchema")
}
