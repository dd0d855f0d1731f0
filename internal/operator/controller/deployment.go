package controller

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/cluster"
	"github.com/mesh-capture/istio-cni/internal/operator/render"
)

// Deployment says how the controller itself is installed.
type Deployment struct {
	Namespace, Revision, Hub, Tag string
	PullSecrets, Watched          []string
}

// Install renders the controller's chart, CRD included.
func (d Deployment) Install(ctx context.Context, detected render.Cluster) (cluster.Install, error) {
	watched := cleanList(d.Watched)
	namespaces := append([]string{d.Namespace}, watched...)
	for _, name := range namespaces {
		if problems := validation.IsDNS1123Label(name); len(problems) > 0 {
			return cluster.Install{}, fmt.Errorf("%q is not a namespace's name: %s", name, problems[0])
		}
	}
	secrets := []any{}
	for _, name := range cleanList(d.PullSecrets) {
		secrets = append(secrets, name)
	}
	values := map[string]any{"revision": d.Revision, "watchedNamespaces": strings.Join(watched, ","), "imagePullSecrets": secrets, "enableCRDTemplates": true}
	for key, value := range map[string]string{"hub": d.Hub, "tag": d.Tag} {
		value = strings.TrimSpace(value)
		if value != "" {
			values[key] = value
		}
	}
	objects, err := render.Chart(ctx, "istio-operator", d.Namespace, values, detected)
	return cluster.Install{
		Owner:      cluster.Owner{Name: "operator", Namespace: d.Namespace, Revision: cmp.Or(d.Revision, api.DefaultRevision)},
		Namespaces: namespaces,
		Components: render.Components{{Name: cluster.Controller, Namespace: d.Namespace, State: render.Enabled, Objects: objects}},
	}, err
}

// Reconciles returns an error if this controller would pass over a resource.
func (d Deployment) Reconciles(resource cluster.Owner) error {
	if watched := cleanList(d.Watched); len(watched) > 0 && !slices.Contains(watched, resource.Namespace) {
		return fmt.Errorf("the controller would not watch its namespace; add %s to --watchedNamespaces", resource.Namespace)
	}
	if d.Revision != "" && d.Revision != api.DefaultRevision && d.Revision != resource.Revision {
		return fmt.Errorf("the controller would reconcile only revision %s; set spec.revision to that", d.Revision)
	}
	return nil
}

func cleanList(items []string) []string {
	var cleaned []string
	for _, item := range items {
		item = strings.TrimSpace(item)
		if item != "" {
			cleaned = append(cleaned, item)
		}
	}
	return cleaned
}
