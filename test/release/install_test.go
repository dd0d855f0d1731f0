//go:build release

package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const module = "github.com/mesh-capture/istio-cni"

// inPrivateCache runs its arguments with no network, and with an overlay on the module cache. So the made-up tag
// never reaches the real cache, while the dependencies keep their paths and need not be compiled again.
const inPrivateCache = `mount -t overlay overlay -o "lowerdir=$CACHE,upperdir=$LAYERS/upper,workdir=$LAYERS/work" "$CACHE" && exec "$@"`

func TestGoInstallFromAGitURL(t *testing.T) {
	testenv.Root(t)
	root, repository, bin, layers := testenv.RepoRoot(t), t.TempDir(), t.TempDir(), t.TempDir()
	check(t, os.Mkdir(filepath.Join(layers, "upper"), 0o755))
	check(t, os.Mkdir(filepath.Join(layers, "work"), 0o755))
	gitEnv := append(os.Environ(), "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_NOSYSTEM=1")

	// The repository has the working tree as the tagged release, and one commit after it.
	git := func(args ...string) string {
		cmd := exec.Command("git", append([]string{"--git-dir", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"}, args...)...)
		cmd.Dir, cmd.Env = root, gitEnv
		return strings.TrimSpace(output(t, cmd))
	}
	git("init", "--bare", "--initial-branch=main")
	git("--work-tree", root, "add", "--all")
	git("--work-tree", root, "commit", "--message", "The release")
	git("tag", "v"+version.Version)
	git("--work-tree", root, "commit", "--allow-empty", "--message", "A later commit")

	download := exec.Command("go", "mod", "download")
	download.Dir = root
	output(t, download)
	cache := strings.TrimSpace(output(t, exec.Command("go", "env", "GOMODCACHE")))
	install := func(pkg string) {
		cmd := exec.Command("unshare", "--mount", "--net", "sh", "-c", inPrivateCache, "sh", "go", "install", module+"/cmd/"+pkg)
		cmd.Dir, cmd.Env = bin, slices.Concat(gitEnv, []string{
			"CACHE=" + cache, "LAYERS=" + layers, "GOBIN=" + bin, "CGO_ENABLED=0",
			// The build cache would otherwise keep an index of the made-up version's files, and use it for any later one.
			"GODEBUG=goindex=0",
			"GOPRIVATE=" + module, "GOPROXY=file://" + cache + "/cache/download", "GOSUMDB=off",
			"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		})
		output(t, cmd)
	}
	expectVersion := func(program, want string) {
		if got := output(t, exec.Command(filepath.Join(bin, program), "version")); !slices.Contains(strings.Fields(got), want) {
			t.Errorf("%s version says %q, want %s", program, got, want)
		}
	}

	for _, command := range must(os.ReadDir(filepath.Join(root, "cmd"))) {
		install(command.Name() + "@v" + version.Version)
		expectVersion(command.Name(), version.Version)
	}
	// The charts and profiles came through the module's zip file, those whose names start with an underscore too.
	if manifest := output(t, exec.Command(filepath.Join(bin, "istio-operator"), "manifest", "generate", "--set", "profile=cni")); !strings.Contains(manifest, "kind: DaemonSet") {
		t.Errorf("the operator renders:\n%s", manifest)
	}
	install("istio-cni@main")
	expectVersion("istio-cni", version.Version+"+"+git("rev-parse", "main")[:7])
}

func TestOnlyTheVersionsTagIsReleased(t *testing.T) {
	script := filepath.Join(testenv.RepoRoot(t), "hack", "check-tag")
	output(t, exec.Command(script, "v"+version.Version))
	for _, tag := range []string{version.Version, "v" + version.Version + "-rc.1", "v0.1.0", ""} {
		if out, err := exec.Command(script, tag).CombinedOutput(); err == nil {
			t.Errorf("the tag %q passes: %s", tag, out)
		}
	}
}
