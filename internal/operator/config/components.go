package config

import (
	"fmt"
	"slices"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// GatewayKind is one of the two lists of gateways.
type GatewayKind struct {
	Component api.ComponentName
	// Key is the list's under spec.components.
	Key string
	// DefaultName is the name of an item that has none, and the chart's key under values.gateways.
	DefaultName string
}

// GatewayKinds are ingress and egress.
var GatewayKinds = []GatewayKind{
	{api.IngressGateways, "ingressGateways", "istio-ingressgateway"},
	{api.EgressGateways, "egressGateways", "istio-egressgateway"},
}

// Part is one rendering of a chart: a component, or one gateway of a list.
type Part struct {
	api.Gateway
	Of api.ComponentName
	// Path is where the resource describes it.
	Path treepath.Path
}

// Parts returns every part, enabled or not, with its namespace filled in.
func (c *Config) Parts() []Part {
	spec := c.Resource.Spec
	at := treepath.Keys("spec", "components")
	single := func(of api.ComponentName, key string, component api.Component) Part {
		return Part{api.Gateway{Component: component}, of, at.Keys(key)}
	}
	parts := []Part{
		single(api.Base, "base", api.Component{Enabled: spec.Components.Base.Enabled, K8s: spec.Components.Base.K8s}),
		single(api.Pilot, "pilot", spec.Components.Pilot),
		single(api.CNI, "cni", spec.Components.CNI),
		single(api.Ztunnel, "ztunnel", spec.Components.Ztunnel),
		single(api.IstiodRemote, "istiodRemote", spec.Components.IstiodRemote),
	}
	for i, gateways := range [][]api.Gateway{spec.Components.IngressGateways, spec.Components.EgressGateways} {
		for _, gateway := range gateways {
			kind := GatewayKinds[i]
			parts = append(parts, Part{gateway, kind.Component, at.Keys(kind.Key).With(treepath.Match{Key: "name", Value: gateway.Name})})
		}
	}
	for i := range parts {
		if parts[i].Namespace == "" {
			parts[i].Namespace = c.DefaultNamespace()
		}
	}
	return parts
}

// Unswitched reports whether the user configured a part, and no layer says if it is on.
func (c *Config) Unswitched(part Part) bool {
	return slices.Contains(c.unswitched, part.Path.String())
}

// DefaultNamespace is where a component goes that names no namespace of its own.
func (c *Config) DefaultNamespace() string {
	if c.Resource.Spec.Namespace != "" {
		return c.Resource.Spec.Namespace
	}
	return c.Resource.IstioNamespace()
}

// nameGateways gives a layer's unnamed gateways the default name, so that they merge with the profile's.
// Since they merge by name, it refuses a name that one list has twice.
func (l *loader) nameGateways(tree map[string]any) {
	for _, kind := range GatewayKinds {
		items, _ := treepath.Lookup[[]any](tree, "spec", "components", kind.Key)
		seen := map[string]bool{}
		for i, item := range items {
			gateway, isMap := item.(map[string]any)
			name, _ := gateway["name"].(string)
			if isMap && name == "" {
				name, gateway["name"] = kind.DefaultName, kind.DefaultName
			}
			if seen[name] {
				l.refuse(specPath.Keys("components", kind.Key).With(treepath.Index(i)).Keys("name"), sameGatewayName(name))
			}
			seen[name] = isMap
		}
	}
}

func sameGatewayName(name string) error {
	return fmt.Errorf("two gateways are called %s; give each its own name", name)
}

// switchGateways carries values.gateways.NAME.enabled over to the component.
func switchGateways(tree map[string]any) {
	for _, kind := range GatewayKinds {
		if enabled, set := treepath.Lookup[bool](tree, "spec", "values", "gateways", kind.DefaultName, "enabled"); set {
			item := map[string]any{"name": kind.DefaultName, "enabled": enabled}
			over := map[string]any{"components": map[string]any{kind.Key: []any{item}}}
			tree["spec"] = merge(tree, map[string]any{"spec": over})["spec"]
		}
	}
}

// merge lays one layer on another. The lists named here merge by their items' names; others replace.
func merge(under, over map[string]any) map[string]any {
	return treepath.Merge(under, over, func(at treepath.Path) []string {
		switch at.String() {
		case "spec.components.ingressGateways", "spec.components.egressGateways", "spec.meshConfig.extensionProviders",
			"spec.values.gateways.istio-ingressgateway.secretVolumes", "spec.values.gateways.istio-egressgateway.secretVolumes":
			return []string{"name"}
		}
		return nil
	})
}
