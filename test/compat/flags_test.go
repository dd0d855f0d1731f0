//go:build compat

package compat

import (
	"os"
	"strings"
	"testing"
)

func TestCommandsAndFlagsStillExist(t *testing.T) {
	release, tree := checkouts(t)
	programs, err := os.ReadDir(release.path("cmd"))
	must(t, err)
	for _, program := range programs {
		if program.Name() == plugin {
			continue
		}
		t.Run(program.Name(), func(t *testing.T) {
			describe := func(c checkout) []string {
				return lines(output(t, c.command(t.Context(), t, t.TempDir(), []string{program.Name()}, []string{"SPY_DESCRIBE=1"}).Cmd))
			}
			expectKept(t, "commands and forms of flags", describe(release), describe(tree))
		})
	}
}

// With any other argument the plugin describes itself as the CNI specification asks, on standard error.
func TestPluginStillPrintsItsVersion(t *testing.T) {
	release, tree := checkouts(t)
	for _, c := range []checkout{release, tree} {
		for _, arg := range []string{"version", "--version"} {
			if out := output(t, c.command(t.Context(), t, t.TempDir(), []string{plugin, arg}, nil).Cmd); !strings.HasPrefix(out, plugin+" ") {
				t.Errorf("%s: %s %s printed %q, want its name and version", c.name, plugin, arg, out)
			}
		}
	}
}

func TestOperatorProfilesStillExist(t *testing.T) {
	release, tree := checkouts(t)
	list := func(c checkout) (profiles []string) {
		for _, line := range lines(output(t, c.command(t.Context(), t, t.TempDir(), []string{"istio-operator", "profile", "list"}, nil).Cmd)) {
			if strings.HasPrefix(line, " ") { // the heading is not indented
				profiles = append(profiles, strings.Fields(line)[0])
			}
		}
		return profiles
	}
	expectKept(t, "profiles", list(release), list(tree))
}
