package config

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// FuzzChartVersion checks that the release alone chooses the rules, and that a damaged Chart.yaml is passed over.
func FuzzChartVersion(f *testing.F) {
	f.Add(uint8(23), uint8(4), "name: istiod")
	f.Add(uint8(24), uint8(0), "version: [")
	f.Add(uint8(0), uint8(0), "version: 1.2e3")
	dir := f.TempDir()
	file := filepath.Join(dir, "charts", istiodChart, "Chart.yaml")
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, minor, patch uint8, anything string) {
		rulesFor := func(text string) Rules {
			if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
			return rulesOf(dir)
		}
		rulesFor(anything) // it must only return
		want := LaterRules
		if minor > 0 && minor < 24 {
			want = EarlierRules
		}
		for _, form := range []string{"version: 1.%d.%d\n", "name: istiod\r\nversion: \"v1.%d.%d-rc.1\"\r\n"} {
			if text := fmt.Sprintf(form, minor, patch); rulesFor(text) != want {
				t.Errorf("%q does not give the rules %d", text, want)
			}
		}
	})
}
