package render

import (
	"cmp"
	"path"

	chart "helm.sh/helm/v4/pkg/chart/v2"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/deployments"
)

// addressAnnotation is written by `make release`.
const addressAnnotation = "mesh-capture/chart"

// Address is where Helm finds the same chart as the embedded one of this name: in a registry if this program is
// from a release, and otherwise in the checkout.
func Address(name string) string {
	var meta chart.Metadata
	if text, err := deployments.Charts.ReadFile(path.Join("charts", name, "Chart.yaml")); err == nil {
		_ = yaml.Unmarshal(text, &meta) // rendering the chart reports a damaged file
	}
	return cmp.Or(meta.Annotations[addressAnnotation], path.Join("deployments/charts", name))
}
