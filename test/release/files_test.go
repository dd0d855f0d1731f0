//go:build release

package release

import (
	"bytes"
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

func (r *published) testDigests(t *testing.T) {
	if got, want := slices.Sorted(maps.Keys(r.pinned)), []string{"charts/cni", "charts/istio-operator", "install-cni", "operator"}; !slices.Equal(got, want) {
		t.Fatalf("it lists %v, want %v", got, want)
	}
	for repository, pinned := range r.pinned {
		tag := r.hub + "/" + repository + ":" + version.Version
		found := must(remote.Get(must(name.NewTag(tag)), loggedIn))
		if got := tag + "@" + found.Digest.String(); got != pinned {
			t.Errorf("the registry has %s, want %s", got, pinned)
		}
		if chart, isChart := strings.CutPrefix(repository, "charts/"); isChart {
			layers := must(v1.ParseManifest(bytes.NewReader(found.Manifest))).Layers
			if len(layers) != 1 || layers[0].Digest.Hex != sum(r.read(t, chart+"-"+version.Version+".tgz")) {
				t.Errorf("%s is not the packaged chart: %+v", repository, layers)
			}
			continue
		}
		index := must(found.ImageIndex())
		check(t, validate.Index(index))
		var got []string
		for _, manifest := range must(index.IndexManifest()).Manifests {
			got = append(got, manifest.Platform.Architecture)
		}
		if want := slices.Sorted(strings.FieldsSeq(*arches)); !slices.Equal(got, want) {
			t.Errorf("%s is for %v, want %v", repository, got, want)
		}
	}
}

func sum(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func (r *published) testChecksums(t *testing.T) {
	verify := exec.Command("sha256sum", "--check", "--strict", "SHA256SUMS")
	verify.Dir = r.dist
	checked := strings.Split(output(t, verify), "\n")
	for _, file := range must(os.ReadDir(r.dist)) {
		if file.Name() != "SHA256SUMS" && !slices.Contains(checked, file.Name()+": OK") {
			t.Errorf("%s has no checksum", file.Name())
		}
	}
}

// cycloneDXSchema is the standard's own, which the library's module has a copy of.
func cycloneDXSchema(t *testing.T) *jsonschema.Schema {
	dir := strings.TrimSpace(output(t, exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/CycloneDX/cyclonedx-go")))
	const at = "http://cyclonedx.org/schema/" // only a name: the compiler fetches nothing
	compiler := jsonschema.NewCompiler()
	for id, file := range map[string]string{
		"bom-1.6.schema.json": "bom-1.6.schema.json", "spdx.schema.json": "spdx.schema.json", "jsf-0.82.schema.json": "jsf-0.82.schemax.json",
	} {
		check(t, compiler.AddResource(at+id, must(jsonschema.UnmarshalJSON(bytes.NewReader(must(os.ReadFile(filepath.Join(dir, "schema", file))))))))
	}
	return must(compiler.Compile(at + "bom-1.6.schema.json"))
}

func (r *published) testSBOMs(t *testing.T) {
	schema := cycloneDXSchema(t)
	for repository, want := range map[string]struct{ programs, packages []string }{
		"install-cni": {[]string{"/usr/local/bin/install-cni", "/usr/local/bin/istio-iptables", "/opt/cni/bin/istio-cni"}, []string{"iptables", "libc6"}},
		"operator":    {[]string{"/usr/local/bin/istio-operator"}, []string{"ca-certificates"}},
	} {
		for arch := range strings.FieldsSeq(*arches) {
			file := fmt.Sprintf("%s-%s-linux-%s.cdx.json", repository, version.Version, arch)
			text := r.read(t, file)
			check(t, schema.Validate(must(jsonschema.UnmarshalJSON(bytes.NewReader(text)))))
			var bom cdx.BOM
			check(t, cdx.NewBOMDecoder(bytes.NewReader(text), cdx.BOMFileFormatJSON).Decode(&bom))
			expect := func(what string, matches func(cdx.Component) bool) {
				if !slices.ContainsFunc(*bom.Components, matches) {
					t.Errorf("%s lacks %s", file, what)
				}
			}

			img := must(remote.Image(must(name.NewDigest(r.pinned[repository])), loggedIn, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch})))
			if got, want := bom.Metadata.Component.Version, must(img.Digest()).String(); got != want {
				t.Errorf("%s describes %s, want %s", file, got, want)
			}
			files := must(image.Files(img))
			for _, program := range want.programs {
				expect(program, func(c cdx.Component) bool {
					return c.Name == program && (*c.Hashes)[0].Value == sum(files[program].Data)
				})
				info := must(buildinfo.Read(bytes.NewReader(files[program].Data)))
				if got := platformOf(info); got != "linux-"+arch || len(info.Deps) == 0 {
					t.Errorf("%s for %s is built for %s, from %d modules", program, arch, got, len(info.Deps))
				}
				for _, module := range append(info.Deps, &debug.Module{Path: "stdlib", Version: "v" + strings.TrimPrefix(info.GoVersion, "go")}) {
					expect(module.Path, func(c cdx.Component) bool { return c.Name == module.Path && c.Version == module.Version })
				}
			}
			for _, name := range want.packages {
				expect(name, func(c cdx.Component) bool {
					return strings.HasPrefix(c.PackageURL, "pkg:deb/debian/"+name+"@") && strings.Contains(c.PackageURL, "distro=debian")
				})
			}
			t.Logf("%s has %d components", file, len(*bom.Components))
		}
	}
}

func platformOf(info *buildinfo.BuildInfo) string {
	settings := map[string]string{}
	for _, setting := range info.Settings {
		settings[setting.Key] = setting.Value
	}
	return settings["GOOS"] + "-" + settings["GOARCH"]
}

func (r *published) testArchives(t *testing.T) {
	for platform := range strings.FieldsSeq(*platforms) {
		dir := r.programs(t, platform)
		programs := []string{"istio-operator", "kubectl-istio_cni"}
		for _, program := range programs { // most cannot run here, but their charts are in them as plain text
			if !bytes.Contains(must(os.ReadFile(filepath.Join(dir, program))), []byte(r.pinned["install-cni"])) {
				t.Errorf("%s for %s does not name the released image", program, platform)
			}
		}
		if strings.HasPrefix(platform, "linux-") {
			programs = append(programs, "install-cni", "istio-cni", "istio-iptables")
		}
		for _, program := range programs {
			if got := platformOf(must(buildinfo.ReadFile(filepath.Join(dir, program)))); got != platform {
				t.Errorf("%s for %s is built for %s", program, platform, got)
			}
		}
	}
}

func (r *published) testKrewManifest(t *testing.T) {
	var manifest struct {
		Metadata struct{ Name string }
		Spec     struct {
			Version   string
			Platforms []struct {
				Selector         struct{ MatchLabels struct{ OS, Arch string } }
				URI, SHA256, Bin string
			}
		}
	}
	check(t, yaml.Unmarshal(r.read(t, "istio-cni.yaml"), &manifest))
	if manifest.Metadata.Name != "istio-cni" || manifest.Spec.Version != "v"+version.Version || len(manifest.Spec.Platforms) != len(strings.Fields(*platforms)) {
		t.Fatalf("the manifest is %+v", manifest)
	}
	for _, p := range manifest.Spec.Platforms {
		archive := strings.TrimPrefix(p.URI, downloadURL+"/")
		if got := sum(r.read(t, archive)); got != p.SHA256 {
			t.Errorf("%s has the checksum %s, and the manifest says %s", archive, got, p.SHA256)
		}
		dir := r.unpack(t, archive)
		for _, file := range must(os.ReadDir(dir)) {
			if !file.Type().IsRegular() {
				t.Errorf("krew would refuse %s in %s, which is no regular file", file.Name(), archive)
			}
		}
		if got, want := platformOf(must(buildinfo.ReadFile(filepath.Join(dir, p.Bin)))), p.Selector.MatchLabels.OS+"-"+p.Selector.MatchLabels.Arch; got != want {
			t.Errorf("%s gets a plugin for %s", want, got)
		}
	}
}
