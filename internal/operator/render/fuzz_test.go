package render

import (
	"slices"
	"strings"
	"testing"
)

// FuzzWarnings checks that a warning is found whatever the notes around it say, and that any key gives a path.
func FuzzWarnings(f *testing.F) {
	f.Add("The agent is installed.", "repair.interval", "it is too short; raise it")
	f.Add("WARNING: \n  WARNING: a: b.", "env.[name:", "a: b")
	f.Fuzz(func(t *testing.T, around, key, why string) {
		warning := key + ": " + why
		if strings.Contains(warning, "\n") {
			return
		}
		notes := around + "\n  " + warningMark + warning + ".\n" + around
		if got := (Output{notes: notes}).Warnings(); !slices.Contains(got, warning) {
			t.Errorf("found %q in:\n%s", got, notes)
		}
		if key != "" && len(keyPath(key)) == 0 {
			t.Errorf("the key %q has no path", key)
		}
	})
}
