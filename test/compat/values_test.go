//go:build compat

package compat

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

// setting is a chart value's dotted path, and something to set it to.
type setting struct {
	path  string
	value any
}

// releasedSettings lists settings to try for every value that a chart declares: in its schema, among
// its defaults, or as a preset. Each default is one of them. The chart will refuse some.
func releasedSettings(t *testing.T, chartDir string) (settings []setting) {
	t.Helper()
	var schema valueSchema
	readYAML(t, filepath.Join(chartDir, "values.schema.json"), &schema)
	settings = schema.settings("", schema.Defs)

	for _, file := range []string{"values.yaml", "files/defaults.yaml"} {
		var defaults map[string]any
		readYAML(t, filepath.Join(chartDir, file), &defaults)
		settings = append(settings, settingsAround("", defaults)...)
	}

	var presets map[string]map[string]any
	readYAML(t, filepath.Join(chartDir, "files/presets.yaml"), &presets)
	for _, path := range paths(settings) {
		// A kind of preset, such as "platform", can be chosen at several paths.
		for name := range presets[path[strings.LastIndex(path, ".")+1:]] {
			settings = append(settings, setting{path, name})
		}
	}
	return settings
}

func paths(settings []setting) (all []string) {
	for _, s := range settings {
		all = append(all, s.path)
	}
	return sortedSet(all)
}

// readYAML leaves the target as it is if the chart has no such file.
func readYAML(t *testing.T, path string, target any) {
	t.Helper()
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	must(t, errors.Join(err, yaml.Unmarshal(text, target)))
}

// valueSchema is the part of JSON Schema that the charts use.
type valueSchema struct {
	Ref        string                 `json:"$ref"`
	Defs       map[string]valueSchema `json:"$defs"`
	Type       any                    `json:"type"` // a name, or a list of names
	Enum       []any                  `json:"enum"`
	Properties map[string]valueSchema `json:"properties"`
}

func (s valueSchema) settings(path string, defs map[string]valueSchema) (settings []setting) {
	if s.Ref != "" {
		return defs[strings.TrimPrefix(s.Ref, "#/$defs/")].settings(path, defs)
	}
	for _, key := range slices.Sorted(maps.Keys(s.Properties)) {
		settings = append(settings, s.Properties[key].settings(join(path, key), defs)...)
	}
	if len(s.Properties) > 0 {
		return settings
	}
	values := s.Enum
	if len(values) == 0 {
		types, isList := s.Type.([]any)
		if !isList {
			types = []any{s.Type}
		}
		for _, name := range types {
			values = append(values, samples[name]...)
		}
	}
	for _, value := range values {
		settings = append(settings, setting{path, value})
	}
	return settings
}

// samples has values of each JSON type, enough that every chart value accepts one.
var samples = map[any][]any{
	"boolean": {true, false},
	"integer": {7},
	"number":  {1.25},
	"string":  {"7s", "/sample"},
	"array":   {[]any{"sample"}, []any{map[string]any{"key": "sample"}}},
	"object":  {map[string]any{"sample": "7"}},
}

// settingsAround returns each default, and samples of its type.
func settingsAround(path string, defaultValue any) (settings []setting) {
	var others []any
	switch value := defaultValue.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			settings = append(settings, settingsAround(join(path, key), value[key])...)
		}
		if len(value) > 0 || path == "" {
			return settings
		}
		others = samples["object"]
	case []any:
		others = samples["array"]
	case bool:
		others = samples["boolean"]
	case float64:
		others = samples["integer"]
	case string:
		others = samples["string"]
	}
	for _, value := range append([]any{defaultValue}, others...) {
		settings = append(settings, setting{path, value})
	}
	return settings
}

func join(path, key string) string { return strings.TrimPrefix(path+"."+key, ".") }

// nest turns settings into a values file's content. A later setting wins.
func nest(settings ...setting) map[string]any {
	values := map[string]any{}
	for _, s := range settings {
		keys := strings.Split(s.path, ".")
		parent := values
		for _, key := range keys[:len(keys)-1] {
			if _, isMap := parent[key].(map[string]any); !isMap {
				parent[key] = map[string]any{}
			}
			parent = parent[key].(map[string]any)
		}
		parent[keys[len(keys)-1]] = s.value
	}
	return values
}
