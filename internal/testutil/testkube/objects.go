package testkube

import (
	"context"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/restmapper"
	"k8s.io/client-go/util/jsonpath"
)

// Field returns what `kubectl get -n NAMESPACE KIND/NAME -o jsonpath={PATH}` prints, or "" if the object is absent.
// It starts no process, so a test can poll it. A kind that the server has never served fails the test.
func (s *Server) Field(t testing.TB, namespace, object, path string) string {
	t.Helper()
	kind, name, _ := strings.Cut(object, "/")
	mapping, err := s.mapping(kind)
	if err != nil {
		t.Fatalf("find the kind of %s: %v", object, err)
	}
	if mapping.Scope.Name() == meta.RESTScopeNameRoot {
		namespace = ""
	}
	// t's context has ended by the time its clean-up runs.
	live, err := dynamic.NewForConfigOrDie(s.Config).Resource(mapping.Resource).Namespace(namespace).Get(context.Background(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return ""
	} else if err != nil {
		t.Fatalf("read %s: %v", object, err)
	}
	var text strings.Builder
	template := jsonpath.New(object).AllowMissingKeys(true)
	if err := template.Parse("{" + path + "}"); err != nil {
		t.Fatal(err)
	}
	if err := template.Execute(&text, live.Object); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

// Apply creates or replaces objects, by server-side apply. It is for setting a test up, and starts no process.
func (s *Server) Apply(t testing.TB, objects ...*unstructured.Unstructured) {
	t.Helper()
	for _, o := range objects {
		mapping, err := s.mapping(o.GroupVersionKind().GroupKind().String())
		if err == nil {
			resource := dynamic.NewForConfigOrDie(s.Config).Resource(mapping.Resource).Namespace(o.GetNamespace())
			_, err = resource.Apply(t.Context(), o.GetName(), o, metav1.ApplyOptions{FieldManager: "test", Force: true})
		}
		if err != nil {
			t.Fatalf("apply %s %s: %v", o.GetKind(), o.GetName(), err)
		}
	}
}

// mapping resolves a kind as kubectl does, so it may be singular or a short name.
func (s *Server) mapping(kind string) (*meta.RESTMapping, error) {
	if known, ok := s.mappings.Load(kind); ok {
		return known.(*meta.RESTMapping), nil
	}
	served := memory.NewMemCacheClient(s.Client.Discovery())
	mapper := restmapper.NewShortcutExpander(restmapper.NewDeferredDiscoveryRESTMapper(served), served, nil)
	found, err := mapper.KindFor(schema.ParseGroupResource(kind).WithVersion(""))
	if err != nil {
		return nil, err
	}
	mapping, err := mapper.RESTMapping(found.GroupKind(), found.Version)
	if err == nil {
		s.mappings.Store(kind, mapping)
	}
	return mapping, err
}
