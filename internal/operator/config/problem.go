package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// Problem is one mistake in the input.
type Problem struct {
	// Source is a file, a flag or a cluster object. Line is 0 for the last two.
	Source string
	Line   int
	Path   treepath.Path
	Err    error
	// Forceable is whether --force turns it into a warning.
	Forceable bool
}

func (p Problem) Error() string {
	source := p.Source
	if p.Line > 0 {
		source += ":" + strconv.Itoa(p.Line)
	}
	parts := []string{source, p.Path.String(), p.Err.Error()}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ": ")
}

// Problems is every mistake found, so that one run shows them all.
type Problems []Problem

func (ps Problems) Error() string {
	const most = 20 // the text has to fit a resource's status
	var lines []string
	for _, p := range ps[:min(len(ps), most)] {
		lines = append(lines, p.Error())
	}
	if len(ps) > most {
		lines = append(lines, fmt.Sprintf("and %d more", len(ps)-most))
	}
	return strings.Join(lines, "\n")
}

// origin is a layer of the input: a document, or a flag that set the path assigned.
type origin struct {
	source   string
	doc      *yaml.Node
	assigned treepath.Path
}

// reach returns how many steps of the path this layer wrote and, for a document, the line of the last.
func (o origin) reach(path treepath.Path) (steps, line int) {
	if o.doc == nil {
		for i, step := range o.assigned[:min(len(o.assigned), len(path))] {
			// Items may be named by index here and by name there.
			if _, isKey := step.(treepath.Key); isKey && step != path[i] {
				return 0, 0
			}
		}
		return len(path), 0
	}
	node := o.doc
	for _, step := range path {
		var next *yaml.Node
		items := yamldoc.Items(node)
		switch step := step.(type) {
		case treepath.Key:
			for key, value := range yamldoc.Entries(node) {
				if key.Value == string(step) {
					next, line = value, key.Line
				}
			}
		case treepath.Index:
			if int(step) < len(items) {
				next, line = items[step], items[step].Line
			}
		case treepath.Match:
			for _, item := range items {
				// A gateway with no name has the default one.
				name := yamldoc.Text(item, step.Key)
				if name == step.Value || name == "" && slices.ContainsFunc(GatewayKinds, func(k GatewayKind) bool { return k.DefaultName == step.Value }) {
					next, line = item, item.Line
				}
			}
		}
		if next == nil {
			break
		}
		node, steps = next, steps+1
	}
	return steps, line
}

// Problem attributes err to the file and line, or the flag, that last set the path.
func (c *Config) Problem(path treepath.Path, err error) Problem {
	problem, best := Problem{Path: path, Err: err}, 1
	for _, o := range c.origins {
		if steps, line := o.reach(path); steps >= best {
			problem.Source, problem.Line, best = o.source, line, steps
		}
	}
	return problem
}
