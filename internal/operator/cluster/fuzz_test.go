package cluster

import (
	"encoding/json"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
)

// FuzzRecordedSelectors checks that an injector which is switched off and on again selects what it did before,
// whatever its annotation held.
func FuzzRecordedSelectors(f *testing.F) {
	for _, seed := range []string{"", "[null]", `[{"webhook":"` + autoWebhook + `","namespace":{"matchLabels":{"team":"a"}},"pod":{}}]`, `[{"webhook":1}]`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, annotation string) {
		injector := switchedOff(&webhookConfig{Webhooks: []admissionv1.MutatingWebhook{{Name: autoWebhook}}})
		injector.Annotations[selectorsAnnotation] = annotation
		on := switchedOn(injector)
		if injector.Annotations[selectorsAnnotation] != annotation || !isOff(injector) {
			t.Fatal("the input was changed")
		}
		want, err := json.Marshal(on.Webhooks)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := json.Marshal(switchedOn(switchedOff(on)).Webhooks); !isOff(on) && (err != nil || string(got) != string(want)) {
			t.Errorf("%s comes back as %s (%v)", want, got, err)
		}
	})
}
