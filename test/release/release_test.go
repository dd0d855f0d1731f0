//go:build release

// Package release tests what a release gives to others: it runs `make release` against a real registry on
// loopback and uses the result, and it installs the programs with `go install`.
package release

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const (
	hostPlatform = runtime.GOOS + "-" + runtime.GOARCH
	downloadURL  = "https://downloads.example.com/istio-cni"
)

var (
	arches    = flag.String("arches", runtime.GOARCH, "the architectures of the images, this machine's among them")
	platforms = flag.String("platforms", hostPlatform, "the platforms of the archives, this machine's among them")
)

// published is a release that has been made.
type published struct {
	*registry
	hub, dist string
	// pinned maps each repository below the hub to the release's name in it, by tag and digest.
	pinned map[string]string
}

func TestRelease(t *testing.T) {
	if !slices.Contains(strings.Fields(*arches), runtime.GOARCH) || !slices.Contains(strings.Fields(*platforms), hostPlatform) {
		t.Fatalf("this test runs what it releases; add %s to ARCHES and %s to PLATFORMS", runtime.GOARCH, hostPlatform)
	}
	r := &published{registry: startRegistry(t), dist: filepath.Join(t.TempDir(), "dist"), pinned: map[string]string{}}
	r.hub = r.address + "/mesh"

	r.expectRefusal(t, "make release HUB=", r.loginDir, "HUB=")
	r.expectRefusal(t, "docker login", t.TempDir())
	if _, err := os.Stat(r.dist); err == nil {
		t.Errorf("a release that was refused made %s", r.dist)
	}

	changes := func() string {
		return output(t, exec.Command("git", "-C", testenv.RepoRoot(t), "diff", "HEAD", "--", "deployments"))
	}
	before := changes()
	t.Log(output(t, r.command(t, r.loginDir)))
	if after := changes(); after != before {
		t.Errorf("the release changed the checkout:\n%s", after)
	}
	for _, line := range strings.Fields(string(r.read(t, "digests.txt"))) {
		repository, _, _ := strings.Cut(strings.TrimPrefix(line, r.hub+"/"), ":")
		r.pinned[repository] = line
	}
	r.expectRefusal(t, "is released already", r.loginDir)

	t.Run("the registry has what digests.txt lists", r.testDigests)
	t.Run("the checksums cover every file", r.testChecksums)
	t.Run("each image has an SBOM of its programs and packages", r.testSBOMs)
	t.Run("each archive has the programs of its platform", r.testArchives)
	t.Run("the krew manifest leads to the kubectl plugin", r.testKrewManifest)
	t.Run("a node installs it with no values", r.testOnNode)
	t.Run("overwriting it gives the same bytes", func(t *testing.T) {
		first := r.read(t, "SHA256SUMS")
		output(t, r.command(t, r.loginDir, "OVERWRITE=true"))
		if second := r.read(t, "SHA256SUMS"); !bytes.Equal(first, second) {
			t.Errorf("the checksums were\n%s\nand are now\n%s", first, second)
		}
	})
}

// command is `make release` for a user whose logins are in a directory.
func (r *published) command(t *testing.T, loginDir string, variables ...string) *exec.Cmd {
	cmd := exec.Command("make", append([]string{
		"release", "HUB=" + r.hub, "DIST=" + r.dist, "ARCHES=" + *arches, "PLATFORMS=" + *platforms, "DOWNLOAD_URL=" + downloadURL,
	}, variables...)...)
	cmd.Dir = testenv.RepoRoot(t)
	cmd.Env = append(os.Environ(), "MAKEFLAGS=", "DOCKER_CONFIG="+loginDir)
	return cmd
}

func (r *published) expectRefusal(t *testing.T, want, loginDir string, variables ...string) {
	t.Helper()
	out, err := r.command(t, loginDir, variables...).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte(want)) || bytes.Contains(out, []byte("building")) {
		t.Fatalf("want a refusal with %q before any build; got %v:\n%s", want, err, out)
	}
}

func (r *published) read(t *testing.T, file string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(r.dist, file))
	check(t, err)
	return data
}

// unpack unpacks an archive from dist into a new directory.
func (r *published) unpack(t *testing.T, archive string) string {
	t.Helper()
	dir := t.TempDir()
	output(t, exec.Command("tar", "-C", dir, "-xzf", filepath.Join(r.dist, archive)))
	return dir
}

// programs unpacks the archive of a platform, and returns the directory of its programs.
func (r *published) programs(t *testing.T, platform string) string {
	t.Helper()
	name := "istio-cni-" + version.Version + "-" + platform
	return filepath.Join(r.unpack(t, name+".tar.gz"), name)
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
