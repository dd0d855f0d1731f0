package config

import (
	"maps"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/operator/schema"
	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// Complete returns the ways to go on from the start of a --set assignment.
func Complete(typed string) []string {
	parent, _, hasValue := treepath.CutAssignment(typed)
	prefix := parent + "="
	if !hasValue {
		prefix = typed[:strings.LastIndex(typed, ".")+1]
		parent = strings.TrimSuffix(prefix, ".")
	}
	path, err := SpecPath(parent)
	if parent == "" {
		path, err = specPath, nil
	}
	shape, _, _ := resourceShape().At(path)
	if err != nil || shape == nil {
		return nil
	}

	next := shape.Enum
	switch {
	case !hasValue:
		next = nil
		for _, name := range slices.Sorted(maps.Keys(shape.Fields)) {
			if shape.Fields[name].Is(schema.Object) {
				next = append(next, name+".")
			} else {
				next = append(next, name+"=")
			}
		}
	case shape.Is(schema.Boolean):
		next = []string{"true", "false"}
	case path.String() == "spec.profile":
		next, _ = ProfileNames("")
	}
	var choices []string
	for _, word := range next {
		if word != "" && strings.HasPrefix(prefix+word, typed) {
			choices = append(choices, prefix+word)
		}
	}
	return choices
}
