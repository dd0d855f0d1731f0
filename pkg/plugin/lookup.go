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
)

const (
	firstRetry, slowestRetry = 50 * time.Millisecond, time.Second
	// firstAttempt is short so that a dead server behind a load balancer does not use up the deadline.
	// Each attempt gets twice the last one's, so a slow server is heard too.
	firstAttempt = 2500 * time.Millisecond
)

var errAmbient = errors.New("the istio-cni entry has ambient_enabled: true, but this plugin supports only sidecars; set ambient.enabled=false in the chart's values")

// decide asks the cheapest source that can answer, and returns which that was.
func (c *call) decide() (sidecar.Decision, agentapi.Step, error) {
	if reason := c.skipByArgs(); reason != "" {
		return sidecar.Decision{Reason: reason}, agentapi.StepArgs, nil
	}
	if c.entry.AmbientEnabled { // an ambient pod has no sidecar, and would pass as a plain one
		return sidecar.Decision{}, agentapi.StepArgs, coded{types.ErrUnsupportedField, errAmbient}
	}
	if reason := sidecar.SkipByAnnotations(c.annotations); reason != "" {
		return sidecar.Decision{Reason: reason}, agentapi.StepAnnotations, nil
	}
	pod, step, err := c.lookUp()
	if err != nil {
		return sidecar.Decision{}, step, err
	}
	decision, err := sidecar.Decide(pod)
	if err != nil {
		return decision, step, coded{types.ErrInvalidNetworkConfig, err}
	}
	return decision, step, nil
}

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

func (c *call) lookUp() (mesh.Pod, agentapi.Step, error) {
	timeout, err := c.entry.Timeout()
	if err != nil {
		return mesh.Pod{}, agentapi.StepArgs, coded{types.ErrInvalidNetworkConfig, err}
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if pod, err := c.agent.Pod(c.pod); err == nil && c.isCurrent(pod) {
		return pod, agentapi.StepAgent, nil
	}

	var cause error
	for wait, patience := firstRetry, firstAttempt; ; wait = min(2*wait, slowestRetry) {
		attempt, cancel := context.WithTimeout(ctx, patience)
		pod, err := podlookup.Get(attempt, c.entry.Kubeconfig, c.pod)
		if attempt.Err() != nil {
			patience *= 2
		}
		cancel()
		if err == nil {
			return pod, agentapi.StepAPIServer, nil
		}
		if cause == nil || ctx.Err() == nil { // an attempt that the deadline cut short says less
			cause = err
		}
		select {
		case <-ctx.Done():
			return pod, agentapi.StepAPIServer, coded{types.ErrTryAgainLater,
				fmt.Errorf("cannot tell within %v whether it is in the mesh, so it must wait: %w", timeout, cause)}
		case <-time.After(wait):
		}
	}
}

// isCurrent guards against a cached pod that would be skipped although the runtime has seen it injected.
func (c *call) isCurrent(pod mesh.Pod) bool {
	_, runtimeSaw := c.annotations[sidecar.Status]
	_, agentSaw := pod.Metadata.Annotations[sidecar.Status]
	return pod.Is(c.pod.UID) && (agentSaw || !runtimeSaw)
}
