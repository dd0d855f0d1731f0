package workload

import (
	"encoding/json"
	"regexp"
	"slices"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// FuzzNamesInManifests checks that a name is found where kubectl prints it: in managedFields, in envFrom and among a
// ConfigMap's keys. Any other manifest must only be survived.
func FuzzNamesInManifests(f *testing.F) {
	f.Add("ISTIO_META_DNS_CAPTURE", "kind: Secret\nstringData: {a: b}\nmetadata: {managedFields: [{fieldsV1: [1]}]}")
	f.Add("traffic.sidecar.istio.io/excludeInboundPorts", "spec: {containers: [{name: app, envFrom: [1, {secretRef: []}]}]}")
	f.Add("null", "")
	isName := regexp.MustCompile(`^[\w./-]{1,253}$`).MatchString
	f.Fuzz(func(t *testing.T, name, other string) {
		docs, _ := yamldoc.Parse("other.yaml", []byte(other)) // then there are none
		DataKeys(docs)
		for _, doc := range docs {
			Template{Node: doc}.EnvFrom("app")
			Template{Node: doc}.WrittenByAnyone()
		}
		if !isName(name) {
			return
		}
		type object = map[string]any
		variable := `k:{"name":"` + name + `"}`
		text, err := json.Marshal(object{
			"kind": "ConfigMap", "data": object{name: "v"},
			"metadata": object{"name": name, "managedFields": []object{{"fieldsV1": object{"f:containers": object{variable: object{}}}}}},
			"spec":     object{"containers": []object{{"name": "app", "envFrom": []object{{"configMapRef": object{"name": name}}}}}},
		})
		if err != nil {
			t.Fatal(err)
		}
		if docs, err = yamldoc.Parse("pod.json", text); err != nil {
			t.Fatal(err)
		}
		template, ref := Template{Node: docs[0]}, DataRef{Kind: "ConfigMap", Name: name}
		if written := template.WrittenByAnyone(); written == nil || !written(name) || written(name+"?") {
			t.Errorf("managedFields is misread in %s", text)
		}
		if sources := template.EnvFrom("app"); !slices.Equal(sources, []EnvSource{{DataRef: ref}}) || !DataKeys(docs)[ref][name] {
			t.Errorf("%s gives the sources %v and the keys %v", text, sources, DataKeys(docs))
		}
	})
}
