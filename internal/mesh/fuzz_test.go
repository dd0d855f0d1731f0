package mesh

import (
	"slices"
	"strings"
	"testing"
)

// FuzzSilenced checks that no text silences a warning that a pod is not captured, and that a list reads back the same.
func FuzzSilenced(f *testing.F) {
	for _, seed := range []string{"", strings.Join(Silenceable(), ", "), strings.ToLower(AnnotationIgnored), CaptureImpossible, SandboxedRuntime + "x", "*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		silenced, err := ParseSilenced(text)
		if err != nil {
			if silenced != nil || strings.Contains(err.Error(), "\n") {
				t.Errorf("%q gives %q with the error %q", text, silenced, err)
			}
			return
		}
		if grave := []Warning{{Reason: CaptureImpossible}, {Reason: SandboxedRuntime}}; len(silenced.Filter(grave)) != len(grave) {
			t.Errorf("%q silences %q", text, silenced)
		}
		if again, err := ParseSilenced(strings.Join(silenced, ",")); err != nil || !slices.Equal(again, silenced) {
			t.Errorf("%q reads back as %q (%v)", silenced, again, err)
		}
	})
}
