package main

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func TestTheDemosPodGoesWhereItsAnnotationsSay(t *testing.T) {
	testenv.Root(t)
	const plugins = "github.com/containernetworking/plugins/plugins/"
	testenv.Build(t, plugins+"main/ptp")
	testenv.Build(t, plugins+"ipam/host-local")
	var out strings.Builder
	if err := run(t.Context(), "../../deployments/demo/pod.yaml", []string{filepath.Dir(testenv.Build(t, "istio-cni"))}, &out); err != nil {
		t.Fatal(err)
	}
	for _, row := range []string{
		`app +198.51.100.1:80 +PROXY :15001, then server +\S+/includeOutboundIPRanges`,
		`app +198.51.100.1:5432 +straight to server +\S+/excludeOutboundPorts`,
		`app +203.0.113.1:443 +straight to server +\S+/excludeOutboundIPRanges`,
		`client +192.0.2.2:8080 +PROXY :15006, then app +\S+/includeInboundPorts`,
		`client +192.0.2.2:9090 +straight to app +\S+/excludeInboundPorts`,
	} {
		if !regexp.MustCompile(row).MatchString(out.String()) {
			t.Errorf("no row %s in:\n%s", row, &out)
		}
	}
}
