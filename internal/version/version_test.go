package version

import (
	"runtime/debug"
	"testing"
)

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

func TestGoInstallShowsACommitThatIsNotATag(t *testing.T) {
	for module, want := range map[debug.Module]string{
		{Version: "v0.2.1-0.20260102150405-0a1b2c3d4e5f", Sum: "h1:x"}: "0a1b2c3",
		{Version: "v0.0.0-20260102150405-0a1b2c3d4e5f", Sum: "h1:x"}:   "0a1b2c3",
		{Version: "v0.2.0", Sum: "h1:x"}:                               "",
		{Version: "v0.2.0-rc.1", Sum: "h1:x"}:                          "",
		{Version: "v0.0.0-20260102150405-0a1b2c3d4e5f"}:                "",
		{Version: "(devel)"}:                                           "",
	} {
		if got := installedCommit(module); got != want {
			t.Errorf("%+v: got %q, want %q", module, got, want)
		}
	}
}
