package docs_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// The security page names the test behind each of its claims, so that a reader can check it.
func TestEveryTestThatTheSecurityPageCitesExists(t *testing.T) {
	declared, declaration := map[string]bool{}, regexp.MustCompile(`(?m)^func (Test\w+)\(`)
	for _, file := range filesBelow(t, os.DirFS(testenv.RepoRoot(t)), "deployments", "internal", "pkg", "test") {
		if strings.HasSuffix(file, "_test.go") {
			for _, match := range declaration.FindAllSubmatch(repoFile(t, file), -1) {
				declared[string(match[1])] = true
			}
		}
	}
	cited := regexp.MustCompile("`(Test\\w+)`").FindAllSubmatch(repoFile(t, "docs/security.md"), -1)
	if len(cited) == 0 {
		t.Fatal("docs/security.md cites no test")
	}
	for _, match := range cited {
		if name := string(match[1]); !declared[name] {
			t.Errorf("docs/security.md cites %s, which does not exist; name the test that now backs the claim, or drop the claim", name)
		}
	}
}
