package explain

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Line is one fact about what is captured, with the setting behind it.
type Line struct {
	Topic  string `json:"topic"`
	Text   string `json:"text"`
	Source string `json:"source,omitempty"`
}

func summarize(pod mesh.Pod, c capture.Config, families []capture.Family, addrsKnown bool) []Line {
	var lines []Line
	addIf := func(condition bool, topic string, setting capture.Setting, text string) {
		if condition {
			lines = append(lines, Line{topic, text, sidecar.Source(pod, setting)})
		}
	}

	addIf(c.InboundPorts.All, "Inbound", capture.InboundPorts, "every TCP port is captured")
	addIf(c.InboundPorts.None(), "Inbound", capture.InboundPorts, "nothing is captured")
	addIf(len(c.InboundPorts.Items) > 0, "Inbound", capture.InboundPorts, "only TCP ports "+list(c.InboundPorts.Items)+" are captured")
	addIf(c.InboundPorts.All, "Inbound", capture.ExcludeInboundPorts, "but not ports "+list(c.ExcludeInboundPorts))
	if !c.InboundPorts.None() {
		addIf(c.Mode == capture.ModeRedirect, "Inbound", capture.TunnelPort, fmt.Sprintf("but not the tunnel port, %d", c.TunnelPort))
		addIf(true, "Inbound", capture.InterceptionMode, fmt.Sprintf("by %s, to the proxy's port %d", c.Mode, c.InboundPort))
	}

	somePorts := !c.OutboundRanges.All && len(c.OutboundPorts) > 0
	outbound := somePorts || !c.OutboundRanges.None()
	addIf(c.OutboundRanges.All, "Outbound", capture.OutboundRanges, "TCP to every address is captured")
	addIf(len(c.OutboundRanges.Items) > 0, "Outbound", capture.OutboundRanges, "TCP to "+list(c.OutboundRanges.Items)+" is captured")
	addIf(somePorts, "Outbound", capture.OutboundPorts, "TCP to ports "+list(c.OutboundPorts)+" is captured")
	addIf(!outbound, "Outbound", capture.OutboundRanges, "nothing is captured")
	if outbound {
		addIf(len(c.ExcludeOutboundRanges) > 0, "Outbound", capture.ExcludeOutboundRanges, "but not to "+list(c.ExcludeOutboundRanges))
		addIf(len(c.ExcludeOutboundPorts) > 0, "Outbound", capture.ExcludeOutboundPorts, "but not to ports "+list(c.ExcludeOutboundPorts))
		addIf(true, "Outbound", capture.ProxyUIDs, "but not from UID "+list(c.ProxyUIDs))
		addIf(true, "Outbound", capture.ProxyGIDs, "but not from GID "+list(c.ProxyGIDs))
	}

	addIf(len(c.ExcludeInterfaces) > 0, "Interfaces", capture.ExcludeInterfaces, "nothing on "+list(c.ExcludeInterfaces)+" is captured")
	addIf(len(c.VirtualInterfaces) > 0, "Interfaces", capture.VirtualInterfaces, "what arrives on "+list(c.VirtualInterfaces)+" counts as outbound, even if it is excluded")
	addIf(c.DNSServers.All, "UDP", capture.DNSCapture, "only DNS is captured")
	addIf(!c.DNSServers.All, "UDP", capture.DNSCapture, "nothing is captured, not even DNS")
	addIf(c.DropInvalid, "Conntrack", capture.DropInvalid, "INVALID packets are dropped")
	ipv6 := slices.Contains(families, capture.IPv6)
	addIf(ipv6, "IPv6", capture.DualStack, "is captured")
	addIf(!ipv6 && addrsKnown, "IPv6", capture.DualStack, "is not captured")
	addIf(!ipv6 && !addrsKnown, "IPv6", capture.DualStack, "is captured only if the pod has no IPv4 address")
	return lines
}

// list joins the first few items; --rules has them all.
func list[T any](items []T) string {
	const most = 8
	var texts []string
	for _, item := range items {
		if text := fmt.Sprint(item); len(texts) == most {
			return fmt.Sprintf("%s and %d more", strings.Join(texts, ", "), len(items)-most)
		} else if !slices.Contains(texts, text) {
			texts = append(texts, text)
		}
	}
	return strings.Join(texts, ", ")
}
