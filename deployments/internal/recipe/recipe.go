// Package recipe says what each of the project's container images holds, and builds it. Naming the result
// and sending it somewhere are left to the two commands that use it, deployments/image and deployments/release.
package recipe

import (
	"bytes"
	"context"
	"debug/elf"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// Machines has the architectures that images are built for.
var Machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// Recipe describes one image: our programs on top of the system files that they need.
type Recipe struct {
	// Name is that of the image's repository.
	Name string

	// programs are paths in the image. The first is its entry point.
	programs []string
	links    image.Layer
	user     string
	// path has the directories that must be on PATH.
	path []string
	// debian takes the system files from Debian's packages, and checkBase makes sure that a base image has them.
	debian    func(ctx context.Context, arch, cache string) (image.Layer, error)
	checkBase func(base baseImage) error
}

// InstallCNI serves the DaemonSet, whose charts name their command, and istio-init and
// istio-validation, where istiod names none and passes "istio-iptables" as the first argument.
var InstallCNI = &Recipe{
	Name:      "install-cni",
	programs:  []string{"/usr/local/bin/istio-iptables", "/usr/local/bin/install-cni", "/opt/cni/bin/istio-cni"},
	path:      []string{"/usr/local/bin", "/usr/sbin"},
	debian:    iptables,
	checkBase: checkIptables,
}

// Operator also answers to "operator", the command in Istio's own chart for it.
var Operator = &Recipe{
	Name:      "operator",
	programs:  []string{"/usr/local/bin/istio-operator"},
	links:     image.Layer{"/usr/local/bin/operator": image.Link("istio-operator")},
	user:      "1337:1337",
	path:      []string{"/usr/local/bin"},
	debian:    publicRoots,
	checkBase: checkRoots,
}

// Named returns the recipe of an image.
func Named(name string) (*Recipe, error) {
	for _, r := range []*Recipe{InstallCNI, Operator} {
		if r.Name == name {
			return r, nil
		}
	}
	return nil, fmt.Errorf("there is no image %q; choose %s or %s", name, InstallCNI.Name, Operator.Name)
}

// Commands returns the names of the programs under cmd/ that the image holds.
func (r *Recipe) Commands() (names []string) {
	for _, program := range r.programs {
		names = append(names, path.Base(program))
	}
	return names
}

// Draft is an image for one architecture that lacks only our programs. Whatever can go wrong with a
// download or a base image has done so by then, so a release learns of it before it compiles anything.
type Draft struct {
	Arch string

	recipe *Recipe
	system v1.Image
	config v1.Config
}

// Prepare fetches the image's system files.
func (r *Recipe) Prepare(ctx context.Context, arch string, from Sources) (*Draft, error) {
	if _, ok := Machines[arch]; !ok {
		return nil, fmt.Errorf("there are no images for the architecture %q; choose %s", arch, strings.Join(slices.Sorted(maps.Keys(Machines)), " or "))
	}
	d := &Draft{Arch: arch, recipe: r, config: v1.Config{
		Entrypoint: r.programs[:1],
		Env:        []string{"PATH=" + strings.Join(r.path, ":")},
		User:       r.user,
		Labels:     map[string]string{"org.opencontainers.image.title": r.Name, "org.opencontainers.image.version": version.Version},
	}}
	var err error
	if base := from.baseOf(r); base != "" {
		err = d.startFromBase(ctx, base, from.Logins)
	} else {
		err = d.startFromDebian(ctx, from.Cache)
	}
	if err != nil {
		return nil, fmt.Errorf("prepare %s for %s: %w", r.Name, arch, err)
	}
	return d, nil
}

func (d *Draft) startFromDebian(ctx context.Context, cache string) error {
	files, err := d.recipe.debian(ctx, d.Arch, cache)
	if err != nil {
		return err
	}
	d.system, err = image.Build(d.Arch, v1.Config{}, files)
	return err
}

// Finish adds our programs from the directory bin, having made sure that they will run in the image.
func (d *Draft) Finish(bin string) (v1.Image, error) {
	layer := image.Layer{}
	maps.Copy(layer, d.recipe.links)
	for _, to := range d.recipe.programs {
		from := filepath.Join(bin, path.Base(to))
		if err := layer.AddProgram(to, from); err != nil {
			return nil, fmt.Errorf("%w; `make image` builds it", err)
		}
		program, err := elf.NewFile(bytes.NewReader(layer[to].Data))
		if err != nil || program.Machine != Machines[d.Arch] || program.Section(".interp") != nil {
			return nil, fmt.Errorf("%s is not a static linux/%s program; build it with CGO_ENABLED=0 GOOS=linux GOARCH=%[2]s", from, d.Arch)
		}
	}
	return image.Extend(d.system, d.config, layer)
}
