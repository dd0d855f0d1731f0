package schema

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

func decode(t *testing.T, shape *Shape, text string) (any, []string) {
	t.Helper()
	docs, err := yamldoc.Parse("f", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	value, mistakes := shape.Decode(docs[0], nil)
	var lines []string
	for _, m := range mistakes {
		lines = append(lines, fmt.Sprintf("%d %s: %v", m.Line, m.Path, m.Err))
	}
	return value, lines
}

func TestScalarsTakeTheTypeOfTheirField(t *testing.T) {
	got, mistakes := decode(t, FromType(corev1.Container{}), `
image: 1.20
tty: yes
stdin: "false"
readinessProbe: {httpGet: {port: "8000"}, tcpSocket: {port: http}, periodSeconds: 5.0}
resources: {limits: {cpu: 1}}`)
	want := map[string]any{
		"image": "1.20", "tty": true, "stdin": false,
		"readinessProbe": map[string]any{
			"httpGet": map[string]any{"port": int64(8000)}, "tcpSocket": map[string]any{"port": "http"}, "periodSeconds": int64(5),
		},
		"resources": map[string]any{"limits": map[string]any{"cpu": "1"}},
	}
	if diff := cmp.Diff(want, got); diff != "" || mistakes != nil {
		t.Error(diff, mistakes)
	}
}

func TestUnknownFieldsReadAsInHelm(t *testing.T) {
	got, _ := decode(t, nil, `{a: on, b: "on", c: 1.5, d: 0644, tag: 1.20, e: 2024-01-02, f: .inf, g: !!str 1}`)
	want := map[string]any{"a": true, "b": "on", "c": 1.5, "d": int64(0o644), "tag": "1.20", "e": "2024-01-02", "f": ".inf", "g": "1"}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestEveryMistakeIsReported(t *testing.T) {
	_, got := decode(t, FromType(corev1.Container{}), `imgae: x
imagePullPolicy: always
tty: maybe
args: x
name: [a]
limits: {}
resources: {limits: {cpu: 1 core, memory: 1e999999999}}
ports: [{containerPort: 99999999999}]`)
	want := []string{
		`1 imgae: unknown field; did you mean "image"?`,
		`2 imagePullPolicy: "always" is not allowed; did you mean "Always"?`,
		`3 tty: must be true or false, not "maybe"`,
		`4 args: must be a list, not "x"`,
		`5 name: must be text, not a list; write it like "a,b"`,
		`6 limits: unknown field; did you mean "resources.limits"?`,
		`7 resources.limits.cpu: "1 core" is not a quantity; write it like 100m, 1 or 128Mi`,
		`7 resources.limits.memory: "1e999999999" is not a quantity; write it like 100m, 1 or 128Mi`,
		`8 ports[0].containerPort: 99999999999 is too large for this field`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestFromJSONSchema(t *testing.T) {
	shape, err := FromJSONSchema([]byte(`{"type": "object", "additionalProperties": false, "$defs": {"text": {"type": ["string", "number"]}},
		"properties": {"list": {"type": "array", "items": {"$ref": "#/$defs/text"}}, "map": {"type": "object", "additionalProperties": {"type": "integer"}}}}`))
	if err != nil {
		t.Fatal(err)
	}
	got, mistakes := decode(t, shape, `{list: [1.20], map: {a: "1"}, mapp: 1}`)
	want := map[string]any{"list": []any{"1.20"}, "map": map[string]any{"a": int64(1)}, "mapp": int64(1)}
	if diff := cmp.Diff(want, got); diff != "" || len(mistakes) != 1 {
		t.Error(diff, mistakes)
	}
}
