package docs_test

import (
	"encoding/json"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

type valuesSchema struct {
	Ref        string                  `json:"$ref"`
	Defs       map[string]valuesSchema `json:"$defs"`
	Properties map[string]valuesSchema `json:"properties"`
}

// cniChartValues is every key of the chart's schema that has no keys of its own, with its default. A test in
// deployments/ makes sure that the schema has each key of the defaults.
func cniChartValues(t *testing.T) inventory {
	t.Helper()
	const chart = "deployments/charts/istio-cni/"
	root := decodeYAML[valuesSchema](t, chart+"values.schema.json")
	actual := inventory{}
	var walk func(key string, schema valuesSchema, defaults any)
	walk = func(key string, schema valuesSchema, defaults any) {
		if name, ok := strings.CutPrefix(schema.Ref, "#/$defs/"); ok {
			schema = root.Defs[name]
		}
		if len(schema.Properties) == 0 {
			actual[key] = thing{checkDefault: valueDefault(defaults)}
		}
		section, _ := defaults.(map[string]any)
		for name, property := range schema.Properties {
			if _, atTheTop := root.Properties[name]; key == "cni" && atTheTop {
				continue // the same value, with the prefix
			}
			walk(strings.TrimPrefix(key+"."+name, "."), property, section[name])
		}
	}
	walk("", root, decodeYAML[map[string]any](t, chart+"files/defaults.yaml"))
	return actual
}

// operatorChartValues is every key of a chart that has no schema: those in values.yaml, and any other that a template reads.
func operatorChartValues(t *testing.T) inventory {
	t.Helper()
	const chart = "deployments/charts/istio-operator/"
	actual, sections := inventory{}, map[string]bool{}
	var walk func(key string, value any)
	walk = func(key string, value any) {
		section, _ := value.(map[string]any)
		if sections[key] = len(section) > 0; !sections[key] {
			actual[key] = thing{checkDefault: valueDefault(value)}
		}
		for name, inner := range section {
			walk(strings.TrimPrefix(key+"."+name, "."), inner)
		}
	}
	walk("", decodeYAML[map[string]any](t, chart+"values.yaml"))
	reference := regexp.MustCompile(`\.Values\.([\w.]+)`)
	for _, match := range reference.FindAllStringSubmatch(textBelow(t, chart+"templates"), -1) {
		if _, known := sections[match[1]]; !known {
			actual[match[1]] = thing{}
		}
	}
	return actual
}

// valueDefault takes the default in YAML. A page may describe in words one that is empty, or that is a list of objects.
func valueDefault(actual any) func(string) error {
	inWords := actual == nil || actual == ""
	if list, ok := actual.([]any); ok && len(list) > 0 {
		_, inWords = list[0].(map[string]any)
	}
	return func(documented string) error {
		var parsed any
		if documented == "" && inWords || yaml.Unmarshal([]byte(documented), &parsed) == nil && reflect.DeepEqual(parsed, actual) {
			return nil
		}
		text, err := json.Marshal(actual)
		if err != nil {
			return err
		}
		return wrongDefault(documented, string(text))
	}
}

func decodeYAML[T any](t *testing.T, path string) (decoded T) {
	t.Helper()
	if err := yaml.Unmarshal(repoFile(t, path), &decoded); err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	return decoded
}
