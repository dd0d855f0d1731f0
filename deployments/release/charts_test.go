package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/version"
)

func TestPublishedChartsNameTheDigestUntilTheUserChoosesAnImage(t *testing.T) {
	const hub, mirror, tag = "registry.example.com/mesh", "mirror.example.com", ":" + version.Version
	digest := "@sha256:" + strings.Repeat("5a", 32)
	helm := testenv.Program(t, "helm")
	t.Chdir(testenv.RepoRoot(t))
	r := must(newRelease(options{hub: hub}, io.Discard))
	r.stage = t.TempDir()
	for _, c := range r.components {
		c.pinned = c.imageTag.String() + digest
	}
	must(r.stageCharts())

	imageLine := regexp.MustCompile(`(?m)^ *image: "(.*)"$`)
	for _, tc := range []struct{ chart, set, want string }{
		{"istio-cni", "ambient.enabled=true", hub + "/install-cni" + tag + digest}, // which adds a hook's Job
		{"istio-cni", "hub=" + hub + "/,tag=,global.hub=" + mirror + ",global.tag=1.30.3", hub + "/install-cni" + tag + digest},
		{"istio-cni", "cni.hub=" + mirror, mirror + "/install-cni" + tag},
		{"istio-cni", "tag=" + version.Version, hub + "/install-cni" + tag},
		{"istio-cni", "image=agent", hub + "/agent" + tag},
		{"istio-cni", "image=" + mirror + "/agent:7", mirror + "/agent:7"},
		{"istio-cni", "hub=" + mirror + ",tag=" + version.Version + digest, mirror + "/install-cni" + tag + digest},
		{"istio-operator", "tag=", hub + "/operator" + tag + digest},
		{"istio-operator", "hub=" + mirror, mirror + "/operator" + tag},
		{"istio-operator", "tag=fix", hub + "/operator:fix"},
	} {
		cmd := exec.Command(helm, "template", "test", filepath.Join(r.chartsDir(), tc.chart), "--set", tc.set)
		cmd.Env = []string{"HOME=" + t.TempDir(), "KUBECONFIG=" + os.DevNull}
		out, err := cmd.CombinedOutput()
		images := imageLine.FindAllStringSubmatch(string(out), -1)
		if err != nil || len(images) == 0 {
			t.Fatalf("%s with %s: %v\n%s", tc.chart, tc.set, err, out)
		}
		for _, image := range images {
			if image[1] != tc.want {
				t.Errorf("%s with %s: got %s, want %s", tc.chart, tc.set, image[1], tc.want)
			}
		}
	}
}
