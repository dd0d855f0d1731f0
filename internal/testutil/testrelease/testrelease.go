// Package testrelease gives tests the project's last release, which hack/release names, takes from git
// history and keeps in the tools folder.
package testrelease

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// Source returns the folder that holds the release's files, laid out as a checkout.
func Source(t testing.TB) string {
	t.Helper()
	return unpack(t)
}

// Artifacts is what the release's own `make image` produces.
type Artifacts struct {
	// Source is the folder that holds the release's files, its charts among them.
	Source string
	// Hub is the registry and path in the names of its images. It differs from the working tree's.
	Hub string
}

// Build builds the release's programs and images, unless an earlier run has.
func Build(t testing.TB) Artifacts {
	t.Helper()
	dir := unpack(t, "images")
	hub, err := os.ReadFile(filepath.Join(dir, "dist", "hub"))
	if err != nil {
		t.Fatalf("read the hub of the release's images: %v; delete %s to build them again", err, dir)
	}
	return Artifacts{Source: dir, Hub: strings.TrimSpace(string(hub))}
}

// Program returns the path of one of the release's programs, which is the same file as in its images.
func (a Artifacts) Program(name string) string {
	return filepath.Join(a.Source, "bin", "linux-"+runtime.GOARCH, name)
}

// ImageArchive returns the path of the archive that holds the image "install-cni" or "operator".
func (a Artifacts) ImageArchive(name string) string {
	return filepath.Join(a.Source, "dist", name+".tar")
}

func unpack(t testing.TB, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(filepath.Join(testenv.RepoRoot(t), "hack", "release"), args...)
	cmd.Env = append(os.Environ(), "ISTIO_CNI_TOOLS="+testenv.ToolsDir())
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("prepare the last release: %v\n%s", err, &stderr)
	}
	return strings.TrimSpace(string(out))
}
