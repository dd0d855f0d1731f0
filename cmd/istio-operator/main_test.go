package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func TestTheBinaryNeedsNothingBesideIt(t *testing.T) {
	binary := testenv.Build(t, "istio-operator")
	for line, want := range map[string]struct {
		code int
		text string
	}{
		"manifest generate --set profile=cni": {0, "kind: DaemonSet"},
		"profile diff default demo":           {1, "+    profile: demo"},
		"nonsense":                            {64, "unknown command"},
	} {
		cmd := exec.CommandContext(t.Context(), binary, strings.Fields(line)...)
		cmd.Dir, cmd.Env = t.TempDir(), []string{}
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != want.code || !strings.Contains(string(out), want.text) {
			t.Errorf("%s: got %v and %.300s; want exit %d and %q", line, err, out, want.code, want.text)
		}
	}
}
