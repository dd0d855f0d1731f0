package render

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/config"
	"github.com/mesh-capture/istio-cni/internal/operator/schema"
	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
	"github.com/mesh-capture/istio-cni/internal/suggest"
	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// applyOverlays returns, for each object that it edited, the path of the last overlay to do so.
func applyOverlays(cfg *config.Config, part config.Part, objects []*unstructured.Unstructured) (map[*unstructured.Unstructured]treepath.Path, error) {
	lastEdit := map[*unstructured.Unstructured]treepath.Path{}
	for i, overlay := range part.K8s.Overlays {
		at := part.Path.Keys("k8s", "overlays").With(treepath.Index(i))
		object, err := overlayTarget(overlay, part.Namespace, objects)
		if err != nil {
			return nil, cfg.Problem(at, err)
		}
		lastEdit[object] = at
		shape := shapeOf(object)
		for j, patch := range overlay.Patches {
			at := at.Keys("patches").With(treepath.Index(j))
			if err := applyPatch(object.Object, shape, patch); err != nil {
				return nil, cfg.Problem(at, fmt.Errorf("in %s %s, %w", overlay.Kind, overlay.Name, err))
			}
		}
	}
	return lastEdit, nil
}

// overlayTarget finds the object by kind and name. The namespace only breaks a tie, so that objects
// which a chart puts elsewhere can be edited too.
func overlayTarget(overlay api.Overlay, namespace string, objects []*unstructured.Unstructured) (*unstructured.Unstructured, error) {
	var matches []*unstructured.Unstructured
	var names []string
	for _, object := range objects {
		if object.GetKind() == overlay.Kind && object.GetName() == overlay.Name {
			matches = append(matches, object)
		}
		names = append(names, object.GetKind()+" "+object.GetName())
	}
	wanted, found := overlay.Kind+" "+overlay.Name, len(matches)
	if found > 1 {
		matches = slices.DeleteFunc(matches, func(o *unstructured.Unstructured) bool { return o.GetNamespace() != namespace })
	}
	if len(matches) == 1 {
		return matches[0], nil
	}
	if found > 1 {
		return nil, fmt.Errorf("%d objects are called %s, and an overlay edits one", found, wanted)
	}
	if nearest, ok := suggest.Nearest(wanted, names); ok {
		return nil, fmt.Errorf("this component has no %s; did you mean %s?", wanted, nearest)
	}
	return nil, fmt.Errorf("this component has no %s; it has %s", wanted, strings.Join(names, ", "))
}

// shapeOf returns the shape of one of Kubernetes' own kinds, or nil.
func shapeOf(object *unstructured.Unstructured) *schema.Shape {
	typed, err := scheme.Scheme.New(object.GroupVersionKind())
	if err != nil {
		return nil
	}
	return schema.FromType(typed)
}

func applyPatch(object map[string]any, shape *schema.Shape, patch api.Patch) error {
	if strings.TrimSpace(patch.Path) == "" {
		return nil
	}
	path, err := treepath.Parse(patch.Path)
	if err != nil {
		return err
	}
	if patch.Value == nil {
		return path.Delete(object)
	}
	shape, bad, err := shape.At(path)
	if err != nil {
		return fmt.Errorf("%s: %w", bad, err)
	}
	value, err := fit(patch.Value, shape, path)
	if err != nil {
		return err
	}
	return path.Set(object, value)
}

// fit returns a copy of a patch's value with the types that its place in the object calls for.
func fit(value any, shape *schema.Shape, at treepath.Path) (any, error) {
	data, err := json.Marshal([]any{value})
	if err != nil {
		return nil, err
	}
	docs, err := yamldoc.Parse("value", data)
	if err != nil {
		return nil, err
	}
	node := docs[0].Content[0]
	// Istio's overlays write maps as text. That stays text where the field is, or may be, a string.
	if text, isText := value.(string); isText && (shape.Is(schema.Object) || shape.Is(schema.Array) || shape == nil && !json.Valid([]byte(text))) {
		inner, err := yamldoc.Parse("value", []byte(text))
		if err == nil && len(inner) == 1 && (yamldoc.IsMap(inner[0]) || shape.Is(schema.Array)) {
			node = inner[0]
		}
	}
	fitted, mistakes := shape.Decode(node, at)
	if len(mistakes) > 0 {
		return nil, fmt.Errorf("%s: %w", mistakes[0].Path, mistakes[0].Err)
	}
	return fitted, nil
}
