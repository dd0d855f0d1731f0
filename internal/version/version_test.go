package version

import "testing"

func TestTheCommitIsBuildMetadata(t *testing.T) {
	if got := String(); got != Version {
		t.Errorf("with no commit: got %q, want %q", got, Version)
	}
	commit = "0a1b2c3"
	t.Cleanup(func() { commit = "" })
	if got, want := String(), Version+"+0a1b2c3"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
