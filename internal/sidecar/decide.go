package sidecar

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Decision is what the plugin does with a pod.
type Decision struct {
	Capture bool
	// Reason reads on from "captured, because" or "skipped, because".
	Reason string
	// Config is set when Capture is.
	Config capture.Config
}

const (
	reasonNotInjected = "it has no " + Status + " annotation, so it was not injected"
	reasonSelfServed  = "its " + InitContainer + " container writes its rules"
)

// Decide says whether the plugin captures the pod, and how. The caller checks the excluded namespaces.
// An error means that it is a mesh pod with a bad setting, which must not start.
func Decide(p Pod) (Decision, error) {
	if reason := skipReason(p); reason != "" {
		return Decision{Reason: reason}, nil
	}
	config, err := Settings(p)
	if err != nil {
		return Decision{}, err
	}
	return Decision{Capture: true, Reason: "it has an injected sidecar", Config: config}, nil
}

func skipReason(p Pod) string {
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
		return reasonSelfServed
	case injectErr == nil && !wanted:
		return "its " + source + " " + Inject + " is false"
	case !injected:
		return reasonNotInjected
	case !hasProxy:
		return "it has no " + ProxyContainer + " container"
	case proxy.enabled(envDisableEnvoy):
		return envDisableEnvoy + " is set on " + ProxyContainer
	case len(proxy.Args) >= 2 && proxy.Args[0] == "proxy" && proxy.Args[1] != "sidecar":
		return fmt.Sprintf("its proxy runs as %q, not as a sidecar", proxy.Args[1])
	case p.modeIsNone():
		return "its " + InterceptionMode + " is NONE"
	}
	return ""
}

func (p Pod) modeIsNone() bool {
	return strings.EqualFold(strings.TrimSpace(p.Metadata.Annotations[InterceptionMode]), "NONE")
}

// enabled reads a boolean variable. What is not a boolean is off, as it is for the proxy itself.
func (c Container) enabled(variable string) bool {
	on, _ := strconv.ParseBool(strings.TrimSpace(c.env(variable)))
	return on
}

// SkipByAnnotations returns the reason to skip a pod where the annotations that a runtime sent
// settle it, and otherwise the empty string.
func SkipByAnnotations(annotations map[string]string) string {
	// The kubelet adds this to every pod, so without it the map may be incomplete.
	if _, whole := annotations["kubernetes.io/config.source"]; !whole {
		return ""
	}
	text, injected := annotations[Status]
	if !injected {
		return reasonNotInjected
	}
	var status struct {
		InitContainers []string `json:"initContainers"`
	}
	if json.Unmarshal([]byte(text), &status) == nil && slices.Contains(status.InitContainers, InitContainer) {
		return reasonSelfServed
	}
	return ""
}

// proxyPorts are the proxy's status, health and metrics ports, which the kubelet and Prometheus call directly.
var proxyPorts = []capture.PortRange{capture.Port(15020), capture.Port(15021), capture.Port(15090)}

// Settings returns the Config that the pod has, or would have once injected. The error lists every bad setting.
func Settings(p Pod) (capture.Config, error) {
	c := capture.DefaultConfig()
	c.InboundPorts.All, c.OutboundRanges.All = true, true
	c.ExcludeOutboundPorts = []capture.PortRange{capture.Port(15020)}

	var errs []error
	for _, a := range annotationSettings {
		key, value, present := p.annotation(a.setting)
		if !present || key != a.key || key == InterceptionMode && p.modeIsNone() {
			continue
		}
		if err := c.Set(a.setting, value); err != nil {
			errs = append(errs, fmt.Errorf("annotation %s: %w", key, err))
		}
	}
	c.ExcludeInboundPorts = append(c.ExcludeInboundPorts, proxyPorts...)

	proxy, _ := p.Container(ProxyContainer)
	setID := func(setting capture.Setting, id *int64) {
		// A proxy that runs as root, as under TPROXY, must not exempt every root process.
		if id == nil || *id == 0 {
			return
		}
		if err := c.Set(setting, strconv.FormatInt(*id, 10)); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", p.Source(setting), err))
		}
	}
	setID(capture.ProxyUIDs, proxy.SecurityContext.RunAsUser)
	setID(capture.ProxyGIDs, proxy.SecurityContext.RunAsGroup)
	c.DNSServers.All = proxy.enabled(envDNSCapture)
	c.DropInvalid = proxy.enabled(envDropInvalid)
	c.DualStack = proxy.enabled(envDualStack)
	return c, errors.Join(errs...)
}

// SandboxedRuntime reports whether the pod's runtime class, going by its name, has a network stack of
// its own (Kata, gVisor). Rules in the pod's namespace never see its sockets, so it needs istio-init.
func (p Pod) SandboxedRuntime() bool {
	class := strings.ToLower(p.Spec.RuntimeClassName)
	return strings.Contains(class, "kata") || strings.Contains(class, "gvisor") || strings.Contains(class, "runsc")
}
