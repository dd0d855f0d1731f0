// Package migrate rewrites Helm values, and the IstioControlPlane of Istio 1.4, as an IstioOperator.
// It moves YAML nodes rather than copying values, so the result is checked against the lines of the original.
package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/mesh-capture/istio-cni/internal/mesh/workload"
	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/operator/config"
	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// File is one input.
type File struct {
	config.Source
	// Under is the key that these values have in their parent chart's, if they are a subchart's.
	Under string
}

// Find reads the files named values.yaml or global.yaml under dir, each before those that override it.
func Find(dir string) ([]File, error) {
	var files []File
	// The separator makes the walk follow dir if it is a link.
	err := filepath.WalkDir(filepath.Clean(dir)+string(filepath.Separator), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || entry.Name() != "values.yaml" && entry.Name() != "global.yaml" {
			return err
		}
		source, err := config.ReadFile(path, nil)
		file := File{Source: source}
		if chart := filepath.Dir(path); entry.Name() == "values.yaml" && chart != filepath.Clean(dir) && filepath.Base(filepath.Dir(chart)) == "charts" {
			if _, err := os.Stat(filepath.Join(chart, "..", "..", "Chart.yaml")); err == nil {
				file.Under = filepath.Base(chart)
			}
		}
		files = append(files, file)
		return err
	})
	depth := func(f File) int { return strings.Count(f.Name, string(filepath.Separator)) }
	slices.SortStableFunc(files, func(a, b File) int { return cmp.Compare(depth(b), depth(a)) })
	return files, err
}

// noHelmValues is what `helm get values` prints for a release that was given none. It is not YAML.
var noHelmValues = regexp.MustCompile(`^\s*USER-SUPPLIED VALUES:\s+(null|\{\})\s*$`)

// Convert merges the files, later ones winning, into one checked resource. Its warnings include all that was left out.
func Convert(files []File, force bool) (*config.Config, error) {
	var docs []config.Document
	var warnings []string
	for _, file := range files {
		if noHelmValues.Match(file.Data) {
			continue
		}
		nodes, err := yamldoc.Parse(file.Name, file.Data)
		if err != nil {
			return nil, err
		}
		for _, node := range workload.Objects(nodes) {
			c := &conversion{file: file.Name, resource: yamldoc.Map()}
			if err := c.convert(node, file.Under); err != nil {
				return nil, err
			}
			docs, warnings = append(docs, config.Document{Source: file.Name, Node: c.resource}), append(warnings, c.warnings...)
		}
	}
	if len(docs) == 0 {
		return nil, errors.New("the input holds no values to convert; for a CNI with its defaults, `istio-operator profile dump cni` prints the resource")
	}
	cfg, err := config.AsWritten(force, docs...)
	if err != nil {
		return nil, err
	}
	cfg.Warnings = append(warnings, cfg.Warnings...)
	return cfg, nil
}

// conversion builds the resource for one document.
type conversion struct {
	file     string
	resource *yaml.Node
	warnings []string
}

func (c *conversion) convert(doc *yaml.Node, under string) error {
	yamldoc.Set(c.resource, "kind", yamldoc.String(api.Kind))
	switch kind := yamldoc.Text(doc, "kind"); {
	case !yamldoc.IsMap(doc):
		return yamldoc.Errorf(c.file, doc, "expected a map of Helm values, or an IstioControlPlane")
	case kind == api.Kind:
		c.resource = doc
	case kind == "IstioControlPlane":
		c.fromControlPlane(doc)
	case kind != "" && yamldoc.Get(doc, "apiVersion") != nil:
		return yamldoc.Errorf(c.file, doc, "this is a %s; expected Helm values or an IstioControlPlane", kind)
	case under != "":
		values := yamldoc.Map()
		yamldoc.Set(values, under, doc)
		c.fromValues(values)
	default:
		c.fromValues(doc)
	}
	return nil
}

// put sets a field under spec, unless value is absent.
func (c *conversion) put(value *yaml.Node, keys ...string) {
	if !yamldoc.IsNull(value) {
		last := len(keys) - 1
		yamldoc.Set(yamldoc.Ensure(yamldoc.Ensure(c.resource, "spec"), keys[:last]...), keys[last], value)
	}
}

// putGateway adds the default gateway of a kind, with these fields.
func (c *conversion) putGateway(kind config.GatewayKind, fields *yaml.Node) {
	if len(fields.Content) > 0 {
		yamldoc.Set(fields, "name", yamldoc.String(kind.DefaultName))
		c.put(yamldoc.List(fields), "components", kind.Key)
	}
}

func (c *conversion) drop(at *yaml.Node, what, why string) {
	c.warnings = append(c.warnings, fmt.Sprintf("%s:%d: %s is left out: %s", c.file, at.Line, what, why))
}

// take removes and returns the node under the keys, along with the maps that this empties.
func take(from *yaml.Node, keys ...string) *yaml.Node {
	if len(keys) == 1 {
		return yamldoc.Remove(from, keys[0])
	}
	inner := yamldoc.Get(from, keys[0])
	node := take(inner, keys[1:]...)
	if node != nil && len(inner.Content) == 0 {
		yamldoc.Remove(from, keys[0])
	}
	return node
}

// switchOf combines a feature's switch with its component's: off if the feature is, else the component's if it has one.
func switchOf(feature, component *yaml.Node) *yaml.Node {
	if on, _ := yamldoc.Bool(feature); !yamldoc.IsNull(feature) && !on || yamldoc.IsNull(component) {
		return feature
	}
	return component
}
