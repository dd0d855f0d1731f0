//go:build compat

package compat

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// importablePackages lists the packages that another module can import.
func (c checkout) importablePackages(t *testing.T) []string {
	t.Helper()
	all := lines(c.run(t, "go", "list", "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./..."))
	return slices.DeleteFunc(all, func(path string) bool { return strings.Contains(path+"/", "/internal/") })
}

func TestGoAPIIsCompatible(t *testing.T) {
	apidiff := os.Getenv("APIDIFF")
	if apidiff == "" {
		t.Fatal("APIDIFF does not name the apidiff program; run these tests with `make compat`, which installs it")
	}
	release, tree := checkouts(t)
	packages := release.importablePackages(t)
	expectKept(t, "importable packages", packages, tree.importablePackages(t))
	for _, pkg := range packages {
		released := filepath.Join(t.TempDir(), "api")
		release.run(t, apidiff, "-w", released, pkg)
		// apidiff exits 0 whatever it finds.
		if changes := tree.run(t, apidiff, "-incompatible", released, pkg); changes != "" {
			t.Errorf("%s would break programs written for the last release; keep what it had, and add the new form beside it:\n%s", pkg, changes)
		}
	}
}
