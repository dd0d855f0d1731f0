package api

import (
	_ "embed"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"
)

//go:embed crd.yaml
var crdYAML []byte

// CRD returns a new copy of the resource's CustomResourceDefinition.
func CRD() *unstructured.Unstructured {
	crd := &unstructured.Unstructured{}
	if err := yaml.Unmarshal(crdYAML, crd); err != nil {
		panic("the embedded CRD is damaged: " + err.Error())
	}
	return crd
}
