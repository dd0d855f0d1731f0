package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/package-url/packageurl-go"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// inventory is the components of an image and what each of them holds, both by their bom-ref.
type inventory struct {
	components map[string]cdx.Component
	holds      map[string][]string
}

func (in inventory) add(holder string, c cdx.Component) (ref string) {
	c.BOMRef = cmp.Or(c.BOMRef, c.PackageURL)
	in.components[c.BOMRef] = c
	if !slices.Contains(in.holds[holder], c.BOMRef) {
		in.holds[holder] = append(in.holds[holder], c.BOMRef)
	}
	return c.BOMRef
}

// writeSBOM writes a software bill of materials for the image of one architecture, as CycloneDX. It reads the
// finished image and not the recipe, so it lists what was shipped, a base image's share included.
func writeSBOM(file string, tag name.Tag, img v1.Image, date time.Time) error {
	files, err := image.Files(img)
	if err != nil {
		return err
	}
	config, err := img.ConfigFile()
	if err != nil {
		return err
	}
	digest, err := img.Digest()
	if err != nil {
		return err
	}
	purl := packageurl.NewPackageURL(packageurl.TypeOCI, "", path.Base(tag.RepositoryStr()), digest.String(),
		qualifiers(map[string]string{"arch": config.Architecture, "repository_url": tag.Repository.Name(), "tag": tag.TagStr()}), "").String()
	subject := cdx.Component{BOMRef: purl, PackageURL: purl, Type: cdx.ComponentTypeContainer, Name: tag.Repository.Name(), Version: digest.String()}

	in := inventory{components: map[string]cdx.Component{}, holds: map[string][]string{}}
	if base := config.Config.Labels[recipe.BaseNameLabel]; base != "" {
		in.add(purl, cdx.Component{BOMRef: "base-image", Type: cdx.ComponentTypeContainer, Name: base, Version: config.Config.Labels[recipe.BaseDigestLabel]})
	}
	in.addGoPrograms(purl, files)
	in.addSystemPackages(purl, files)

	var components []cdx.Component
	dependencies := []cdx.Dependency{{Ref: purl, Dependencies: new(in.holds[purl])}}
	for _, ref := range slices.Sorted(maps.Keys(in.components)) {
		components = append(components, in.components[ref])
		if held := in.holds[ref]; len(held) > 0 {
			dependencies = append(dependencies, cdx.Dependency{Ref: ref, Dependencies: &held})
		}
	}
	bom := cdx.NewBOM()
	bom.Metadata = &cdx.Metadata{Timestamp: date.Format(time.RFC3339), Component: &subject}
	bom.Components, bom.Dependencies = &components, &dependencies

	var text bytes.Buffer
	// More scanners read 1.6 than the library's latest.
	if err := cdx.NewBOMEncoder(&text, cdx.BOMFileFormatJSON).SetPretty(true).SetEscapeHTML(false).EncodeVersion(bom, cdx.SpecVersion1_6); err != nil {
		return err
	}
	return os.WriteFile(file, text.Bytes(), 0o644)
}

// addGoPrograms lists each Go program with the modules that the linker recorded in it.
func (in inventory) addGoPrograms(holder string, files image.Layer) {
	for _, at := range slices.Sorted(maps.Keys(files)) {
		if files[at].Mode&0o111 == 0 {
			continue
		}
		info, err := buildinfo.Read(bytes.NewReader(files[at].Data))
		if err != nil {
			continue // it is not written in Go
		}
		program := in.add(holder, cdx.Component{
			BOMRef: "file:" + at, Type: cdx.ComponentTypeApplication, Name: at,
			Hashes: &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: fmt.Sprintf("%x", sha256.Sum256(files[at].Data))}},
		})
		if "https://"+info.Main.Path == homepage {
			info.Main.Version = "v" + version.Version // the linker knows it only in a checkout of the tag
		}
		if info.Main.Path != "" {
			in.add(program, goModule(info.Main.Path, info.Main.Version))
		}
		toolchain, _, _ := strings.Cut(strings.TrimPrefix(info.GoVersion, "go"), " ")
		in.add(program, goModule("stdlib", "v"+toolchain))
		for _, module := range info.Deps {
			module = cmp.Or(module.Replace, module)
			in.add(program, goModule(module.Path, module.Version))
		}
	}
}

func goModule(module, version string) cdx.Component {
	namespace, base := path.Split(module)
	purl := packageurl.NewPackageURL(packageurl.TypeGolang, strings.TrimSuffix(namespace, "/"), base, version, nil, "")
	return cdx.Component{Type: cdx.ComponentTypeLibrary, Name: module, Version: version, PackageURL: purl.String()}
}

func (in inventory) addSystemPackages(holder string, files image.Layer) {
	system := readDistribution(files)
	var distro string
	if system.id != "" {
		distro = strings.TrimSuffix(system.id+"-"+system.version, "-")
		holder = in.add(holder, cdx.Component{BOMRef: "os:" + distro, Type: cdx.ComponentTypeOS, Name: system.id, Version: system.version})
	}
	for _, p := range readPackages(files) {
		purl := packageurl.NewPackageURL(p.format, cmp.Or(system.id, "unknown"), p.name, p.version,
			qualifiers(map[string]string{"arch": p.arch, "distro": distro, "upstream": p.source}), "")
		in.add(holder, cdx.Component{Type: cdx.ComponentTypeLibrary, Name: p.name, Version: p.version, PackageURL: purl.String()})
	}
}

// qualifiers leaves out those with no value, which a package URL may not have.
func qualifiers(values map[string]string) packageurl.Qualifiers {
	maps.DeleteFunc(values, func(_, value string) bool { return value == "" })
	return packageurl.QualifiersFromMap(values)
}
