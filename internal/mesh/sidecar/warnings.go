package sidecar

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// The reasons of warnings, which are also those of the agent's Events.
const (
	MisspeltAnnotation  = "MisspeltAnnotation"
	SettingHasNoEffect  = "SettingHasNoEffect"
	ProxyIdentityShared = "ProxyIdentityShared"
	IPFamilyNotCaptured = "IPFamilyNotCaptured"
	ProbePortExcluded   = "ProbePortExcluded"
)

// Warning is something about a pod that is allowed but is probably not what its author meant.
type Warning struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

func warning(reason, format string, args ...any) Warning {
	return Warning{reason, fmt.Sprintf(format, args...)}
}

// Warnings lists them, in a stable order, for a pod that is captured or will be once injected. addrs
// are the pod's addresses, where known.
func Warnings(p mesh.Pod, addrs []netip.Addr) []Warning {
	var found []Warning
	for _, key := range slices.Sorted(maps.Keys(p.Metadata.Annotations)) {
		if meant, ok := meantKey(key); ok {
			found = append(found, warning(MisspeltAnnotation, "annotation %s is not known and is ignored; did you mean %s?", key, meant))
		}
	}
	config, err := Settings(p)
	if err != nil {
		return found // Decide reports it
	}
	found = append(found, withoutEffect(p, config)...)
	found = append(found, sharedIdentities(p, config)...)
	const probePort = 15002
	if slices.ContainsFunc(config.ExcludeOutboundPorts, func(r capture.PortRange) bool { return r.Contains(probePort) }) {
		found = append(found, warning(ProbePortExcluded,
			"%s covers port %d, which %s dials if it runs Istio's image, and it would then never pass; leave that port out", ExcludeOutboundPorts, probePort, ValidationContainer))
	}

	hasIPv6 := slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is6() && a.IsGlobalUnicast() && a != capture.IPv6.Passthrough() })
	if hasIPv6 && !slices.Contains(config.Families(addrs), capture.IPv6) {
		found = append(found, warning(IPFamilyNotCaptured,
			"the pod has an IPv6 address but only IPv4 is captured, so its IPv6 traffic skips the proxy; set %s=true on %s (meshConfig.defaultConfig.proxyMetadata)",
			envDualStack, ProxyContainer))
	}
	return found
}

func withoutEffect(p mesh.Pod, c capture.Config) []Warning {
	var found []Warning
	warnIf := func(condition bool, format string, args ...any) {
		if condition {
			found = append(found, warning(SettingHasNoEffect, format, args...))
		}
	}
	has := func(key string) bool { return strings.TrimSpace(p.Metadata.Annotations[key]) != "" }
	_, rerouted := p.Metadata.Annotations[RerouteVirtualInterfaces]
	noOutbound := c.OutboundRanges.None() && len(c.OutboundPorts) == 0

	warnIf(len(c.OutboundPorts) > 0 && c.OutboundRanges.All,
		`%s has no effect: it adds to %s, which already captures everything; to capture only those ports, set that to ""`,
		IncludeOutboundPorts, IncludeOutboundIPRanges)
	// istiod stamps the status port on every pod, which is not the author's doing.
	warnIf(!c.InboundPorts.All && slices.ContainsFunc(c.ExcludeInboundPorts, func(r capture.PortRange) bool { return !slices.Contains(proxyPorts, r) }),
		`%s has no effect: it counts only while %s is "*"; leave the ports out of that list instead`, ExcludeInboundPorts, IncludeInboundPorts)
	warnIf(noOutbound && len(c.ExcludeOutboundRanges) > 0,
		"%s has no effect: %s is empty, so nothing outbound is captured; remove one of them", ExcludeOutboundIPRanges, IncludeOutboundIPRanges)
	warnIf(noOutbound && has(ExcludeOutboundPorts) && c.DNSServers.None(),
		"%s has no effect: %s is empty, so nothing outbound is captured; remove one of them", ExcludeOutboundPorts, IncludeOutboundIPRanges)
	warnIf(rerouted && has(KubevirtInterfaces),
		"%s has no effect: %s replaces it; list every interface there", KubevirtInterfaces, RerouteVirtualInterfaces)
	for _, a := range annotationSettings {
		_, labelled := p.Metadata.Labels[a.key]
		warnIf(labelled, "label %s has no effect: it is read only as an annotation; move it there", a.key)
	}
	proxy, _ := p.Container(ProxyContainer)
	for _, variable := range proxyVariables {
		value := strings.TrimSpace(proxy.Getenv(variable))
		_, err := strconv.ParseBool(value)
		warnIf(value != "" && err != nil, "%s=%q on %s has no effect; write true or false", variable, value, ProxyContainer)
	}
	return found
}

// sharedIdentities looks only at ordinary containers: running an init container as the proxy is the
// documented way to let it out before the proxy is up.
func sharedIdentities(p mesh.Pod, c capture.Config) []Warning {
	var found []Warning
	for _, app := range p.Spec.Containers {
		check := func(field string, id *int64, proxyIDs []uint32) {
			if app.Name != ProxyContainer && id != nil && slices.Contains(proxyIDs, uint32(*id)) {
				found = append(found, warning(ProxyIdentityShared,
					"container %s has the proxy's %s, %d, so its outbound traffic skips the proxy and mTLS; give it another", app.Name, field, *id))
			}
		}
		check("runAsUser", cmp.Or(app.SecurityContext.RunAsUser, p.Spec.SecurityContext.RunAsUser), c.ProxyUIDs)
		check("runAsGroup", cmp.Or(app.SecurityContext.RunAsGroup, p.Spec.SecurityContext.RunAsGroup), c.ProxyGIDs)
	}
	return found
}
