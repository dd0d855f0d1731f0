package workload

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

func find(t *testing.T, text string) []Template {
	t.Helper()
	docs, err := yamldoc.Parse("in.yaml", []byte(strings.ReplaceAll(text, "SPEC", "spec: {containers: [{name: app}]}")))
	if err != nil {
		t.Fatal(err)
	}
	return Find(docs)
}

func TestFind(t *testing.T) {
	var got []string
	for _, template := range find(t, `
{kind: Pod, metadata: {name: p, namespace: ns}, SPEC}
---
{kind: Service, metadata: {name: none}, spec: {ports: []}}
---
{kind: CronJob, metadata: {name: c}, spec: {jobTemplate: {spec: {template: {SPEC}}}}}
---
kind: List
items:
- {kind: Deployment, metadata: {name: d}, spec: {template: {SPEC}}, status: {template: {SPEC}}}
- {kind: PodTemplate, metadata: {name: t}, template: {SPEC}}
---
{kind: PodList, items: [{metadata: {generateName: web-}, SPEC}]}
---
{kind: JobSet, metadata: {name: j}, spec: {jobs: [{template: {SPEC}}, {podTemplate: {SPEC}}]}}
---
{kind: Policy, metadata: {name: none}, spec: {pattern: {SPEC}}}
---
just text
`) {
		got = append(got, template.String())
	}
	want := []string{"Pod ns/p", "CronJob c", "Deployment d", "PodTemplate t", "Pod web-", "JobSet j", "JobSet j"}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestPodKeepsUnquotedTextAndNamesBadLines(t *testing.T) {
	pod, err := find(t, "kind: Job\nmetadata: {name: j}\nspec: {template: {metadata: {annotations: {a: 5432, b: 1.20}}, SPEC}}")[0].Pod()
	if a := pod.Metadata.Annotations; err != nil || pod.Metadata.Name != "j" || a["a"] != "5432" || a["b"] != "1.20" {
		t.Errorf("got %+v, %v", pod, err)
	}
	_, err = find(t, "kind: Pod\nmetadata: {name: p, annotations: [a]}\nSPEC")[0].Pod()
	if err == nil || !strings.Contains(err.Error(), "Pod p is not a valid pod: line 2") {
		t.Errorf("got %v", err)
	}
}

func TestEveryOneOfManyAnnotationsIsDecoded(t *testing.T) {
	var entries strings.Builder
	for i := range 8000 {
		fmt.Fprintf(&entries, "k%d: %d, ", i, i)
	}
	pod, err := find(t, "{kind: Pod, metadata: {annotations: {"+entries.String()+"}}, SPEC}")[0].Pod()
	if got := pod.Metadata.Annotations; err != nil || len(got) != 8000 || got["k0"] != "0" || got["k7999"] != "7999" {
		t.Errorf("got %d annotations, %v", len(got), err)
	}
	if _, err := find(t, "{kind: Pod, metadata: {labels: {"+entries.String()+"last: [a]}}, SPEC}")[0].Pod(); err == nil || !strings.Contains(err.Error(), "!!seq") {
		t.Errorf("a list as a label's value gave %v", err)
	}
}
