//go:build compat

package compat

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"helm.sh/helm/v4/pkg/chart/common"
	"helm.sh/helm/v4/pkg/chart/common/util"
	chart "helm.sh/helm/v4/pkg/chart/v2"
	"helm.sh/helm/v4/pkg/chart/v2/loader"
	"helm.sh/helm/v4/pkg/engine"
)

// prerequisites has, for each value that does nothing alone, the settings under which it does something.
var prerequisites = map[string][]setting{
	"resourceQuotas.pods":     {{"resourceQuotas.enabled", true}},
	"global.defaultResources": {{"cni.resources.requests", nil}},
	"manifests.subPath":       {{"manifests.volume.emptyDir.medium", "Memory"}},
}

func prerequisitesOf(path string) []setting {
	for prefix, settings := range prerequisites {
		if strings.HasPrefix(strings.TrimPrefix(path, "cni."), prefix) {
			return settings
		}
	}
	return nil
}

// effect is what one setting does to a chart.
type effect string

const (
	refused   effect = "is refused"
	noChange  effect = "changes nothing"
	hasChange effect = "changes the manifest"
)

// renderer renders a chart as `helm template` does, without starting a process for each of many settings.
type renderer struct {
	chart *chart.Chart
	// manifests holds what has been rendered, by the JSON of its values.
	manifests map[string]map[string]string
}

func (c checkout) renderer(t *testing.T, name string) renderer {
	t.Helper()
	loaded, err := loader.Load(c.path("deployments", "charts", name))
	must(t, err)
	return renderer{chart: loaded, manifests: map[string]map[string]string{}}
}

func (r renderer) render(t *testing.T, settings ...setting) (map[string]string, error) {
	t.Helper()
	// Going through JSON gives Helm a copy of its own, with the types that a values file has.
	text, err := json.Marshal(nest(settings...))
	must(t, err)
	if files, done := r.manifests[string(text)]; done {
		return files, nil
	}
	var values map[string]any
	must(t, json.Unmarshal(text, &values))
	options := common.ReleaseOptions{Name: "release", Namespace: "mesh", Revision: 1, IsInstall: true}
	top, err := util.ToRenderValuesWithSchemaValidation(r.chart, values, options, common.DefaultCapabilities, false)
	if err != nil {
		return nil, err
	}
	files, err := engine.Engine{}.RenderWithContext(t.Context(), r.chart, top)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(files, func(name, _ string) bool { return strings.HasSuffix(name, "NOTES.txt") })
	r.manifests[string(text)] = files
	return files, nil
}

// effectOf also returns the reason for a refusal.
func (r renderer) effectOf(t *testing.T, s setting) (effect, error) {
	t.Helper()
	base := prerequisitesOf(s.path)
	without, err := r.render(t, base...)
	must(t, err)
	with, err := r.render(t, append(slices.Clone(base), s)...)
	switch {
	case err != nil:
		return refused, err
	case maps.Equal(with, without):
		return noChange, nil
	}
	return hasChange, nil
}

// Whatever the release's chart accepts, the working tree's must accept. What changes the release's
// manifest must change the working tree's too, and what changes nothing is a default, which must stay
// one. Only a value that never had an effect, such as one of Istio's that is merely tolerated, may gain one.
func TestChartValuesStillWork(t *testing.T) {
	release, tree := checkouts(t)
	charts, err := os.ReadDir(release.path("deployments", "charts"))
	must(t, err)
	for _, entry := range charts {
		t.Run(entry.Name(), func(t *testing.T) {
			t.Parallel()
			settings := releasedSettings(t, release.path("deployments", "charts", entry.Name()))
			compareEffects(t, release.renderer(t, entry.Name()), tree.renderer(t, entry.Name()), settings)
		})
	}
}

func compareEffects(t *testing.T, released, current renderer, settings []setting) {
	t.Helper()
	effects := make([]effect, len(settings))
	var effective []setting
	for i, s := range settings {
		effects[i], _ = released.effectOf(t, s) // a refusal only means that the sample does not suit the value
		if effects[i] == hasChange {
			effective = append(effective, s)
		}
	}
	if len(effective) == 0 {
		t.Fatal("no value of the release has an effect, so this test would pass whatever was removed; fix how it finds them")
	}
	// A value is unused if neither it nor any value under it has an effect.
	unused := slices.DeleteFunc(paths(settings), func(path string) bool {
		return slices.ContainsFunc(effective, func(s setting) bool { return strings.HasPrefix(s.path+".", path+".") })
	})

	for i, s := range settings {
		if effects[i] == refused {
			continue
		}
		got, err := current.effectOf(t, s)
		if got == refused {
			t.Errorf("%s=%#v is accepted by the last release, but refused by the working tree; accept it again, because users' values files may have it: %v", s.path, s.value, err)
		} else if got != effects[i] && !slices.Contains(unused, s.path) {
			t.Errorf("%s=%#v %s in the last release, but %s in the working tree; keep the value and its default, because users' values files depend on them", s.path, s.value, effects[i], got)
		}
	}
	t.Logf("checked %d values; these are only accepted, and have no effect in the release: %v", len(paths(settings)), unused)
}
