package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	chart "helm.sh/helm/v4/pkg/chart/v2"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
)

const (
	chartsSource = "deployments/charts"

	// A published chart's annotations give its image, by tag and digest, and its own address. They are not values,
	// because `helm upgrade --reuse-values` would carry the last release's over to the next.
	imageAnnotation = "mesh-capture/image"
	chartAnnotation = "mesh-capture/chart"
)

// defaultHubLine also matches the comment by which the CNI's values.yaml shows its default.
var defaultHubLine = regexp.MustCompile(`(?m)^((?:# )?hub: )` + regexp.QuoteMeta(string(recipe.DefaultHub)) + `$`)

// stageCharts copies the charts to the stage and makes them name the hub, and each image that has been built by now.
// It maps each file that it changed from its path in the checkout to its path in the stage.
func (r *release) stageCharts() (map[string]string, error) {
	if err := os.RemoveAll(r.chartsDir()); err != nil {
		return nil, err
	}
	if err := os.CopyFS(r.chartsDir(), os.DirFS(chartsSource)); err != nil {
		return nil, fmt.Errorf("copy %s: %w", chartsSource, err)
	}
	changed := map[string]string{}
	for _, c := range r.components {
		dir := filepath.Join(r.chartsDir(), c.chartDir)
		files, err := setHub(dir, r.hub)
		if err != nil {
			return nil, fmt.Errorf("the chart %s: %w", c.chartDir, err)
		}
		if err := annotate(filepath.Join(dir, "Chart.yaml"), c); err != nil {
			return nil, fmt.Errorf("the chart %s: %w", c.chartDir, err)
		}
		for _, file := range append(files, "Chart.yaml") {
			changed[filepath.Join(chartsSource, c.chartDir, file)] = filepath.Join(dir, file)
		}
	}
	return changed, nil
}

// setHub edits the text, which keeps the comments that `helm show values` prints. It returns the files that it changed.
func setHub(dir string, hub recipe.Hub) (changed []string, err error) {
	for _, file := range []string{"values.yaml", "files/defaults.yaml"} {
		text, err := os.ReadFile(filepath.Join(dir, file))
		if os.IsNotExist(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		if !defaultHubLine.Match(text) {
			return nil, fmt.Errorf("%s has no line \"hub: %s\" for the release to replace; put it back", file, recipe.DefaultHub)
		}
		text = defaultHubLine.ReplaceAll(text, []byte("${1}"+strconv.Quote(string(hub))))
		if err := os.WriteFile(filepath.Join(dir, file), text, 0o644); err != nil {
			return nil, err
		}
		changed = append(changed, file)
	}
	return changed, nil
}

func annotate(file string, c *component) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var meta chart.Metadata
	if err := yaml.UnmarshalStrict(text, &meta); err != nil {
		return fmt.Errorf("read Chart.yaml: %w", err)
	}
	if want := c.chartTag.TagStr(); meta.Name != c.chartName || meta.Version != want || meta.AppVersion != want {
		return fmt.Errorf("it is %s %s with the appVersion %s; in Chart.yaml, set the name to %s and both versions to %s",
			meta.Name, meta.Version, meta.AppVersion, c.chartName, want)
	}
	if meta.Annotations == nil {
		meta.Annotations = map[string]string{}
	}
	meta.Annotations[chartAnnotation] = "oci://" + c.chartTag.String()
	if c.pinned != "" {
		meta.Annotations[imageAnnotation] = c.pinned
	}
	if text, err = yaml.Marshal(meta); err != nil {
		return err
	}
	return os.WriteFile(file, text, 0o644)
}
