package migrate

import (
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/mesh-capture/istio-cni/internal/operator/config"
	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// retiredFeatures became part of istiod or were removed.
var retiredFeatures = []string{"policy", "telemetry", "security", "configManagement", "autoInjection", "coreDNS"}

// fromControlPlane converts a v1alpha2 resource, in which components are grouped into features.
func (c *conversion) fromControlPlane(doc *yaml.Node) {
	if metadata := yamldoc.Get(doc, "metadata"); metadata != nil {
		yamldoc.Set(c.resource, "metadata", metadata)
	}
	spec := yamldoc.Get(doc, "spec")
	if namespace := take(spec, "defaultNamespace"); yamldoc.Text(namespace) != "" {
		c.put(namespace, "namespace")
		if yamldoc.Get(spec, "values", "global", "istioNamespace") == nil {
			yamldoc.Set(yamldoc.Ensure(spec, "values", "global"), "istioNamespace", namespace)
		}
	}
	c.putValues(take(spec, "values"))
	c.put(take(spec, "base", "enabled"), "components", "base", "enabled")

	// The CNI's feature was off unless it said otherwise; the others followed the profile.
	if cni := yamldoc.Get(spec, "cni"); yamldoc.IsMap(cni) && yamldoc.IsNull(yamldoc.Get(cni, "enabled")) {
		yamldoc.Set(cni, "enabled", yamldoc.String("false"))
	}
	for _, single := range [][2]string{{"trafficManagement", "pilot"}, {"cni", "cni"}} {
		if fields := component(spec, single[0], single[1]); len(fields.Content) > 0 {
			c.put(fields, "components", single[1])
		}
	}
	for i, name := range []string{"ingressGateway", "egressGateway"} {
		c.putGateway(config.GatewayKinds[i], component(spec, "gateways", name))
	}
	for _, feature := range []string{"trafficManagement", "cni", "gateways"} {
		take(spec, feature, "enabled")
		take(spec, feature, "components", "namespace")
	}

	for key, value := range yamldoc.Entries(spec) {
		switch {
		case slices.Contains(retiredFeatures, key.Value):
			c.drop(key, key.Value, "Istio no longer has that as a separate part")
		case slices.Contains([]string{"base", "trafficManagement", "cni", "gateways"}, key.Value):
			c.dropLeftovers(value, key.Value)
		default:
			// Among these are hub, tag and profile; what is unknown is then reported as such.
			c.put(value, key.Value)
		}
	}
}

// component takes one component out of its feature, with the feature's switch and namespace folded in.
func component(spec *yaml.Node, feature, name string) *yaml.Node {
	enabled, namespace := yamldoc.Get(spec, feature, "enabled"), yamldoc.Get(spec, feature, "components", "namespace")
	fields := take(spec, feature, "components", name)
	if !yamldoc.IsMap(fields) {
		fields = yamldoc.Map()
	}
	// A feature that is on leaves it to the profile which gateways run.
	own := yamldoc.Get(fields, "enabled")
	if on, _ := yamldoc.Bool(enabled); feature == "gateways" && on {
		enabled = nil
	}
	enabled = switchOf(enabled, own)
	if !yamldoc.IsNull(enabled) {
		yamldoc.Set(fields, "enabled", enabled)
	}
	if yamldoc.Text(fields, "namespace") == "" && yamldoc.Text(namespace) != "" {
		yamldoc.Set(fields, "namespace", namespace)
	}
	return fields
}

func (c *conversion) dropLeftovers(node *yaml.Node, path string) {
	for key, value := range yamldoc.Entries(node) {
		if key.Value == "components" {
			c.dropLeftovers(value, path+".components")
		} else {
			c.drop(key, path+"."+key.Value, "an IstioOperator has no such field")
		}
	}
}
