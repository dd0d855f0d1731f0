package sidecar

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Decision is what the plugin does with a pod.
type Decision struct {
	Capture bool
	// Reason completes the sentence "captured, because" or "skipped, because".
	Reason string
	// Config is set when Capture is.
	Config capture.Config
}

const (
	reasonNotInjected      = "it has no " + Status + " annotation, so it was not injected"
	reasonHasInitContainer = "its " + InitContainer + " container writes its rules"
)

// Decide says whether the plugin captures the pod, and how. The caller checks the excluded namespaces.
// An error means that it is a mesh pod with a bad setting, which must not start.
func Decide(p mesh.Pod) (Decision, error) {
	if reason := skipReason(p); reason != "" {
		return Decision{Reason: reason}, nil
	}
	config, err := Settings(p)
	if err != nil {
		return Decision{}, err
	}
	return Decision{Capture: true, Reason: "it has an injected sidecar", Config: config}, nil
}

func skipReason(p mesh.Pod) string {
	_, injected := p.Metadata.Annotations[Status]
	_, hasInit := p.Container(InitContainer)
	proxy, hasProxy := p.Container(ProxyContainer)
	inject, source := p.Metadata.Annotations[Inject], "annotation"
	if label, ok := p.Metadata.Labels[Inject]; ok {
		inject, source = label, "label"
	}
	wanted, injectErr := strconv.ParseBool(strings.TrimSpace(inject))

	switch {
	case p.Spec.HostNetwork:
		return "it uses the host's network"
	case hasInit:
		return reasonHasInitContainer
	case injectErr == nil && !wanted:
		return "its " + source + " " + Inject + " is false"
	case !injected:
		return reasonNotInjected
	case !hasProxy:
		return "it has no " + ProxyContainer + " container"
	case proxy.Enabled(envDisableEnvoy):
		return envDisableEnvoy + " is set on " + ProxyContainer
	case len(proxy.Args) >= 2 && proxy.Args[0] == "proxy" && proxy.Args[1] != "sidecar":
		return fmt.Sprintf("its proxy runs as %q, not as a sidecar", proxy.Args[1])
	case modeIsNone(p):
		return "its " + InterceptionMode + " is NONE"
	}
	return ""
}

func modeIsNone(p mesh.Pod) bool {
	return strings.EqualFold(strings.TrimSpace(p.Metadata.Annotations[InterceptionMode]), "NONE")
}

// OptedOut reports whether all that keeps the pod out of the mesh is a label or an annotation, which an
// edit can remove.
func OptedOut(p mesh.Pod) bool {
	if skipReason(p) == "" {
		return false
	}
	status, injected := p.Metadata.Annotations[Status]
	p.Metadata.Labels, p.Metadata.Annotations = nil, map[string]string{Status: status}
	return injected && skipReason(p) == ""
}
