package deployments

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/version"
)

func read(t *testing.T, name string) string {
	t.Helper()
	data, err := Charts.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func parse[T any](t *testing.T, text string) (out T) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(text), &out); err != nil {
		t.Fatal(err)
	}
	return out
}

func TestChartsHaveTheReleasesVersion(t *testing.T) {
	files, err := fs.Glob(Charts, "charts/*/Chart.yaml")
	if err != nil || len(files) == 0 {
		t.Fatalf("no charts: %v", err)
	}
	for _, file := range files {
		chart := parse[struct{ Version, AppVersion string }](t, read(t, file))
		expect(t, file, []string{chart.Version, chart.AppVersion}, []string{version.Version, version.Version})
	}
}

func TestValuesFileShowsTheDefaults(t *testing.T) {
	shown, defaults := read(t, chartDir+"/values.yaml"), read(t, chartDir+"/files/defaults.yaml")
	if set := parse[map[string]any](t, shown); len(set) > 0 {
		t.Errorf("values.yaml sets %v, which no preset could then change", set)
	}
	uncommented := regexp.MustCompile(`(?m)^# `).ReplaceAllString(shown, "")
	expect(t, "values.yaml, uncommented", parse[map[string]any](t, uncommented), parse[map[string]any](t, defaults))
	expect(t, "the chart given its own defaults", render(t, uncommented), render(t, ""))
}

func TestPackagedChartRendersAsItsDirectory(t *testing.T) {
	dist := t.TempDir()
	pack := exec.Command("../hack/dist", version.Version)
	pack.Env = append(os.Environ(), "DIST="+dist)
	verify := exec.Command("sha256sum", "--check", "--strict", "SHA256SUMS")
	verify.Dir = dist
	for _, cmd := range []*exec.Cmd{pack, verify} {
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", cmd, err, out)
		}
	}
	want, wantErr := helm(t, "", "template", chartDir)
	got, err := helm(t, "", "template", dist+"/cni-"+version.Version+".tgz")
	if err := errors.Join(wantErr, err); err != nil {
		t.Fatal(err)
	}
	expect(t, "the packaged chart", got, want)
}

type schema struct {
	Ref        string            `json:"$ref"`
	Defs       map[string]schema `json:"$defs"`
	Properties map[string]schema
}

func TestEveryValueIsTyped(t *testing.T) {
	root := parse[schema](t, read(t, chartDir+"/values.schema.json"))
	var walk func(prefix string, values map[string]any, s schema)
	walk = func(prefix string, values map[string]any, s schema) {
		for key, value := range values {
			property, ok := s.Properties[key]
			if !ok {
				t.Errorf("the schema lacks %s%s", prefix, key)
			}
			if name, ok := strings.CutPrefix(property.Ref, "#/$defs/"); ok {
				property = root.Defs[name]
			}
			// A map such as a set of labels takes any key.
			if nested, ok := value.(map[string]any); ok && len(property.Properties) > 0 {
				walk(prefix+key+".", nested, property)
			}
		}
	}
	walk("", parse[map[string]any](t, read(t, chartDir+"/files/defaults.yaml")), root)

	for key, property := range root.Properties {
		if key != "cni" && property.Ref != "#/$defs/copiedDefaults" {
			expect(t, "the schema of cni."+key, root.Properties["cni"].Properties[key], property)
		}
	}
}
