package sidecar

import (
	"encoding/json"
	"maps"
	"testing"
)

// FuzzStatusAnnotation checks that no text in an injected pod's status lets the plugin skip it without a lookup,
// and that the edits in it read back the same.
func FuzzStatusAnnotation(f *testing.F) {
	for _, seed := range []string{
		"", "null", `{"initContainers":["istio-validation"],"containers":["istio-proxy"]}`, `{"initContainers":["istio-init"]}`,
		`{"istioOperatorEdits":{"annotations":{"a":"1"},"replaced":{"a":""},"env":{"B":"true"}}}`, `{"istioOperatorEdits":[]}`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, status string) {
		if reason, certain := SkipByAnnotations(map[string]string{"kubernetes.io/config.source": "api", Status: status}); certain {
			t.Errorf("%q has the pod skipped, because %s", status, reason)
		}
		edits, recorded := RecordedEdits(status)
		if !recorded {
			return
		}
		text, err := json.Marshal(map[string]Edits{EditsKey: edits})
		if err != nil {
			t.Fatal(err)
		}
		back, recorded := RecordedEdits(string(text))
		if !recorded || !maps.Equal(back.Annotations, edits.Annotations) || !maps.Equal(back.Replaced, edits.Replaced) || !maps.Equal(back.Env, edits.Env) {
			t.Errorf("%+v reads back as %+v", edits, back)
		}
	})
}
