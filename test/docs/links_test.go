package docs_test

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func TestEveryLinkOfTheManualResolves(t *testing.T) {
	for _, complaint := range brokenLinks(t, os.DirFS(testenv.RepoRoot(t))) {
		t.Error(complaint)
	}
}

func TestABrokenLinkIsFound(t *testing.T) {
	got := brokenLinks(t, fstest.MapFS{
		"README.md": {Data: []byte("# Top\n\n[a](docs/a.md#the-x_y-flag) [b](docs/a.md#again-1) [c](#top) [d](docs) [e](https://example.com/x.md)\n" +
			"[f](docs/gone.md) [g](docs/a.md#gone) [h](#gone) `[i](code.md)`\n")},
		"docs/a.md": {Data: []byte("# The `x_y` flag?\n## Again\n## Again\n\n    # gone\n\n| A |\n|---|\n| [j](../README.md#top) [k](README.md) |\n")},
	})
	want := []string{
		"README.md links to docs/gone.md, but there is no docs/gone.md",
		"README.md links to docs/a.md#gone, but docs/a.md has no such heading",
		"README.md links to #gone, but README.md has no such heading",
		"docs/a.md links to README.md, but there is no docs/README.md",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

// An error text or a chart's comment that names a page sends the user there just as a link does.
func TestEveryPageThatTheProductNamesExists(t *testing.T) {
	repo, pageName := os.DirFS(testenv.RepoRoot(t)), regexp.MustCompile(`\bdocs/[\w/-]+\.md\b`)
	for _, file := range filesBelow(t, repo, "cmd", "deployments", "internal", "pkg") {
		if strings.Contains(file, "/testdata/") || strings.HasSuffix(file, "_test.go") {
			continue
		}
		for _, page := range pageName.FindAllString(string(repoFile(t, file)), -1) {
			if _, err := fs.Stat(repo, page); err != nil {
				t.Errorf("%s names %s, which does not exist", file, page)
			}
		}
	}
}

// brokenLinks follows each relative link of README.md and docs/. It opens no address outside the repository.
func brokenLinks(t *testing.T, repo fs.FS) (complaints []string) {
	t.Helper()
	pages := map[string]markdown{}
	load := func(file string) markdown {
		if _, ok := pages[file]; !ok {
			source, err := fs.ReadFile(repo, file)
			if err != nil {
				t.Fatal(err)
			}
			pages[file] = parseMarkdown(source)
		}
		return pages[file]
	}
	for _, file := range filesBelow(t, repo, "README.md", "docs") {
		if path.Ext(file) != ".md" {
			continue
		}
		for _, link := range load(file).links {
			parsed, err := url.Parse(link)
			if err != nil {
				complaints = append(complaints, fmt.Sprintf("%s: %v", file, err))
				continue
			}
			if parsed.IsAbs() {
				continue
			}
			target := file
			if parsed.Path != "" {
				target = path.Join(path.Dir(file), parsed.Path)
			}
			switch _, err := fs.Stat(repo, target); {
			case err != nil:
				complaints = append(complaints, fmt.Sprintf("%s links to %s, but there is no %s", file, link, target))
			case parsed.Fragment != "" && (path.Ext(target) != ".md" || !slices.Contains(load(target).anchors, parsed.Fragment)):
				complaints = append(complaints, fmt.Sprintf("%s links to %s, but %s has no such heading", file, link, target))
			}
		}
	}
	return complaints
}

func filesBelow(t *testing.T, repo fs.FS, roots ...string) (files []string) {
	t.Helper()
	for _, root := range roots {
		err := fs.WalkDir(repo, root, func(file string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				files = append(files, file)
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return files
}
