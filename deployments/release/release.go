package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// A component is an image and the chart that installs it.
type component struct {
	recipe *recipe.Recipe
	// chartDir is under deployments/charts, and chartName is the name in its Chart.yaml.
	chartDir, chartName string

	imageTag, chartTag name.Tag
	drafts             []*recipe.Draft
	// These are set once the image is built. pinned is its name with the tag and the digest.
	index  v1.ImageIndex
	pinned string
}

// release is one run of the command. It checks what it can, builds everything in a directory of its own, and
// only then pushes, so a build that fails leaves the hub and dist as they were.
//
// The order of the builds follows from who names whom. The charts name the images by digest, and istio-operator and
// the kubectl plugin have the charts built in. So the CNI's image comes first, then the operator's, whose copy of the
// CNI's chart names it, and last the archives, whose programs name both.
type release struct {
	options
	// components are in the order of their builds.
	components []*component
	stage      string
	progress   io.Writer
}

func run(ctx context.Context, args []string, logins authn.Keychain, stdout io.Writer) error {
	o, err := parseOptions(args, logins)
	if err != nil {
		return err
	}
	r, err := newRelease(o, stdout)
	if err != nil {
		return err
	}
	if err := r.checkHub(ctx); err != nil {
		return err
	}
	if err := r.prepareImages(ctx); err != nil {
		return err
	}

	// Inside dist, so that moving the files there cannot fail for lack of space or permission after the push.
	if err := os.MkdirAll(r.dist, 0o755); err != nil {
		return err
	}
	if r.stage, err = os.MkdirTemp(r.dist, ".release-"); err != nil {
		return err
	}
	defer os.RemoveAll(r.stage)
	if err := os.Mkdir(r.outDir(), 0o755); err != nil {
		return err
	}

	for _, c := range r.components {
		if err := r.buildImage(ctx, c); err != nil {
			return err
		}
	}
	if err := r.buildArchives(ctx); err != nil {
		return err
	}
	if err := r.writeKrewManifest(); err != nil {
		return err
	}
	pushed, err := r.push(ctx)
	if err != nil {
		return err
	}
	return r.deliver(pushed)
}

func newRelease(o options, progress io.Writer) (*release, error) {
	r := &release{options: o, progress: progress, components: []*component{
		{recipe: recipe.InstallCNI, chartDir: "istio-cni", chartName: "cni"},
		{recipe: recipe.Operator, chartDir: "istio-operator", chartName: "istio-operator"},
	}}
	for _, c := range r.components {
		var err error
		if c.imageTag, err = o.hub.Tag(c.recipe.Name, version.Version); err != nil {
			return nil, err
		}
		if c.chartTag, err = o.hub.Tag("charts/"+c.chartName, version.Version); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// The directories of the stage. outDir has the files that go to dist.
func (r *release) outDir() string    { return filepath.Join(r.stage, "out") }
func (r *release) chartsDir() string { return filepath.Join(r.stage, "charts") }
func (r *release) binDir() string    { return filepath.Join(r.stage, "bin") }

func (r *release) prepareImages(ctx context.Context) error {
	for _, c := range r.components {
		for _, arch := range r.arches {
			draft, err := c.recipe.Prepare(ctx, arch, r.sources)
			if err != nil {
				return err
			}
			c.drafts = append(c.drafts, draft)
		}
	}
	return nil
}

// buildImage builds a component's image for each architecture, and writes its SBOMs.
func (r *release) buildImage(ctx context.Context, c *component) error {
	var images []v1.Image
	for _, draft := range c.drafts {
		target := platform{"linux", draft.Arch}
		fmt.Fprintf(r.progress, "building the image %s for %s\n", c.recipe.Name, target)
		bin, err := r.compile(ctx, target, c.recipe.Commands())
		if err != nil {
			return err
		}
		img, err := draft.Finish(bin)
		if err != nil {
			return fmt.Errorf("build %s: %w", c.recipe.Name, err)
		}
		sbom := filepath.Join(r.outDir(), fmt.Sprintf("%s-%s-%s.cdx.json", c.recipe.Name, version.Version, target))
		if err := writeSBOM(sbom, c.imageTag, img, r.date); err != nil {
			return fmt.Errorf("write the SBOM of %s for %s: %w", c.recipe.Name, target, err)
		}
		images = append(images, img)
	}
	index, err := image.Index(images...)
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	c.index, c.pinned = index, c.imageTag.String()+"@"+digest.String()
	return nil
}

func (r *release) buildArchives(ctx context.Context) error {
	for _, target := range r.platforms {
		fmt.Fprintf(r.progress, "building the archives for %s\n", target)
		commands := []string{"istio-operator", "kubectl-istio_cni"} // only these two are of use on a Mac
		if target.os == "linux" {
			commands = slices.Concat(commands, recipe.InstallCNI.Commands())
		}
		if _, err := r.compile(ctx, target, commands); err != nil {
			return err
		}
	}
	return r.pack(ctx)
}
