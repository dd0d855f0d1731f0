package main

import (
	"bytes"
	"fmt"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// test/docs holds the demos in the README and the manual to this test's golden file.
func TestTheOutputThatTheManualShows(t *testing.T) {
	testenv.Root(t)
	const upstream = "github.com/containernetworking/plugins/plugins/"
	testenv.Build(t, upstream+"main/ptp")
	testenv.Build(t, upstream+"ipam/host-local")
	plugins := []string{filepath.Dir(testenv.Build(t, "istio-cni"))}
	t.Chdir(testenv.RepoRoot(t)) // the demos print the manifest's path

	var out bytes.Buffer
	fmt.Fprintln(&out, "$ make demo")
	if err := run(t.Context(), "deployments/demo/pod.yaml", plugins, &out); err != nil {
		t.Fatal(err)
	}
	fmt.Fprintln(&out, "$ make demo MODE=ambient")
	if err := runAmbient(t.Context(), "deployments/demo/ambient.yaml", plugins, &out); err != nil {
		t.Fatal(err)
	}
	duration := regexp.MustCompile(` in [0-9.]+(µ|m)?s\b`)
	testenv.Golden(t, "test/demo/testdata/manual.txt", duration.ReplaceAll(out.Bytes(), []byte(" in DURATION")))
}
