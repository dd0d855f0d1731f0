package sidecar

import (
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/suggest"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const trafficPrefix = "traffic.sidecar.istio.io/"

// The annotations that the plugin reads. Inject is also a label.
const (
	Status                   = "sidecar.istio.io/status"
	Inject                   = "sidecar.istio.io/inject"
	InterceptionMode         = "sidecar.istio.io/interceptionMode"
	IncludeInboundPorts      = trafficPrefix + "includeInboundPorts"
	ExcludeInboundPorts      = trafficPrefix + "excludeInboundPorts"
	IncludeOutboundIPRanges  = trafficPrefix + "includeOutboundIPRanges"
	ExcludeOutboundIPRanges  = trafficPrefix + "excludeOutboundIPRanges"
	IncludeOutboundPorts     = trafficPrefix + "includeOutboundPorts"
	ExcludeOutboundPorts     = trafficPrefix + "excludeOutboundPorts"
	ExcludeInterfaces        = trafficPrefix + "excludeInterfaces"
	KubevirtInterfaces       = trafficPrefix + "kubevirtInterfaces"
	RerouteVirtualInterfaces = "istio.io/reroute-virtual-interfaces"
)

// The variables on the proxy's container that the plugin reads.
const (
	envDisableEnvoy = "DISABLE_ENVOY"
	envDNSCapture   = "ISTIO_META_DNS_CAPTURE"
	envDropInvalid  = "INVALID_DROP"
	envDualStack    = "ISTIO_DUAL_STACK"
)

var proxyVariables = []string{envDisableEnvoy, envDNSCapture, envDropInvalid, envDualStack}

var annotationSettings = []struct {
	key     string
	setting capture.Setting
}{
	{InterceptionMode, capture.InterceptionMode},
	{IncludeInboundPorts, capture.InboundPorts},
	{ExcludeInboundPorts, capture.ExcludeInboundPorts},
	{IncludeOutboundIPRanges, capture.OutboundRanges},
	{ExcludeOutboundIPRanges, capture.ExcludeOutboundRanges},
	{IncludeOutboundPorts, capture.OutboundPorts},
	{ExcludeOutboundPorts, capture.ExcludeOutboundPorts},
	{ExcludeInterfaces, capture.ExcludeInterfaces},
	{RerouteVirtualInterfaces, capture.VirtualInterfaces},
	{KubevirtInterfaces, capture.VirtualInterfaces},
}

var knownKeys = []string{
	Status, Inject, InterceptionMode, IncludeInboundPorts, ExcludeInboundPorts, IncludeOutboundIPRanges, ExcludeOutboundIPRanges,
	IncludeOutboundPorts, ExcludeOutboundPorts, ExcludeInterfaces, KubevirtInterfaces, RerouteVirtualInterfaces,
}

// annotation returns the key and value that set a setting on this pod; the first key present wins.
// With none present, the key is the one that the user should add.
func annotation(p mesh.Pod, setting capture.Setting) (key, value string, present bool) {
	for _, a := range annotationSettings {
		if a.setting != setting {
			continue
		}
		if value, ok := p.Metadata.Annotations[a.key]; ok {
			return a.key, value, true
		}
		if key == "" {
			key = a.key
		}
	}
	return key, "", false
}

// Source names what controls a setting on this pod, in the user's terms. It is empty for a fixed one.
func Source(p mesh.Pod, setting capture.Setting) string {
	if key, _, present := annotation(p, setting); present {
		return key
	} else if key != "" {
		return key + " (default)"
	}
	if source := map[capture.Setting]string{
		capture.ProxyUIDs: "runAsUser", capture.ProxyGIDs: "runAsGroup",
		capture.DNSCapture: envDNSCapture, capture.DropInvalid: envDropInvalid, capture.DualStack: envDualStack,
	}[setting]; source != "" {
		return source + " on " + ProxyContainer
	}
	return ""
}

// meantKey reports whether key looks like a misspelling of one of ours, and of which.
func meantKey(key string) (string, bool) {
	if slices.Contains(knownKeys, key) {
		return "", false
	}
	// Three edits is below the distance from our keys to Istio's other annotations.
	if meant, ok := suggest.Within(key, knownKeys, 3); ok {
		return meant, true
	}
	if strings.HasPrefix(key, trafficPrefix) {
		return suggest.Within(key, knownKeys, len(key))
	}
	prefix, name, prefixed := strings.Cut(key, "/")
	if !prefixed {
		name = key
	} else if !strings.Contains(prefix, "istio") {
		return "", false
	}
	for _, a := range annotationSettings {
		if _, known, _ := strings.Cut(a.key, "/"); strings.EqualFold(name, known) {
			return a.key, true
		}
	}
	return "", false
}
