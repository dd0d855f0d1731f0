package api

import (
	"slices"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func TestCRDDescribesTheResource(t *testing.T) {
	var crd apiextensionsv1.CustomResourceDefinition
	if err := runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(CRD().Object, &crd, true); err != nil {
		t.Fatal(err)
	}
	if want := GroupVersionResource.GroupResource().String(); crd.Name != want || crd.Spec.Names.Kind != Kind {
		t.Errorf("the CRD is %s of kind %s, want %s of kind %s", crd.Name, crd.Spec.Names.Kind, want, Kind)
	}
	if v := crd.Spec.Versions[0]; v.Name != Version || v.Subresources.Status == nil || !*v.Schema.OpenAPIV3Schema.XPreserveUnknownFields {
		t.Errorf("want %s with a status and unknown fields kept, got %+v", Version, v)
	}
}

func TestParentsComeFirst(t *testing.T) {
	for i, name := range ComponentNames {
		if parent := name.Parent(); parent != "" && !slices.Contains(ComponentNames[:i], parent) {
			t.Errorf("%s is listed before its parent %s", name, parent)
		}
	}
}
