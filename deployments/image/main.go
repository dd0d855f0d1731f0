// Command image builds the project's container images from their recipes, with no container engine, and
// writes them to archives or pushes them. `make image` and `make push` run it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const usage = "usage: image [flags] -cache DIR {-out DIR | -push} ARCH=DIR [ARCH=DIR]"

// platform is an architecture and the directory of binaries that were built for it.
type platform struct{ arch, bin string }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], authn.DefaultKeychain, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, logins authn.Keychain, stdout io.Writer) error {
	flags := flag.NewFlagSet("image", flag.ContinueOnError)
	var (
		names = flags.String("images", "install-cni,operator", "the images to build")
		where = flags.String("hub", string(recipe.DefaultHub), "the registry and path in the images' names")
		label = flags.String("tag", version.Version, "the images' tag")
		out   = flags.String("out", "", "write NAME.tar to this directory, for one architecture")
		push  = flags.Bool("push", false, "push one index of all architectures, with the logins of docker or podman")
	)
	sources := recipe.Sources{Logins: logins}
	sources.AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		return err
	}
	platforms, err := parsePlatforms(flags.Args())
	switch {
	case err != nil:
		return err
	case sources.Cache == "" || *push == (*out != "") || len(platforms) == 0:
		return errors.New(usage)
	case !*push && len(platforms) > 1:
		return errors.New("an archive holds one architecture; build each into its own directory, or push them")
	}

	hub, err := recipe.ParseHub(*where)
	if err != nil {
		return err
	}

	// All are built before any is written, so that a mistake in the second changes nothing.
	var tags []name.Tag
	built := map[name.Tag][]v1.Image{}
	for which := range strings.SplitSeq(*names, ",") {
		r, err := recipe.Named(which)
		if err != nil {
			return err
		}
		tag, err := hub.Tag(which, *label)
		if err != nil {
			return err
		}
		tags = append(tags, tag)
		if built[tag], err = buildImages(ctx, r, platforms, sources); err != nil {
			return err
		}
	}
	for _, tag := range tags {
		var result string
		if *push {
			result, err = pushIndex(tag, built[tag], remote.WithContext(ctx), remote.WithAuthFromKeychain(logins))
		} else {
			result = filepath.Join(*out, path.Base(tag.RepositoryStr())+".tar")
			if err = os.MkdirAll(*out, 0o755); err == nil {
				err = image.Save(result, tag, built[tag][0])
			}
		}
		if err != nil {
			return fmt.Errorf("write %s: %w", tag, err)
		}
		fmt.Fprintln(stdout, tag, result)
	}
	return nil
}

func parsePlatforms(args []string) ([]platform, error) {
	var platforms []platform
	for _, arg := range args {
		arch, bin, _ := strings.Cut(arg, "=")
		if _, ok := recipe.Machines[arch]; !ok || bin == "" {
			return nil, fmt.Errorf("%q: write amd64=DIR or arm64=DIR", arg)
		}
		platforms = append(platforms, platform{arch, bin})
	}
	return platforms, nil
}

func buildImages(ctx context.Context, r *recipe.Recipe, platforms []platform, sources recipe.Sources) ([]v1.Image, error) {
	var images []v1.Image
	for _, p := range platforms {
		draft, err := r.Prepare(ctx, p.arch, sources)
		if err != nil {
			return nil, err
		}
		img, err := draft.Finish(p.bin)
		if err != nil {
			return nil, fmt.Errorf("build %s: %w", r.Name, err)
		}
		images = append(images, img)
	}
	return images, nil
}

// pushIndex returns the digest of what it pushed.
func pushIndex(tag name.Tag, images []v1.Image, options ...remote.Option) (string, error) {
	index, err := image.Index(images...)
	if err != nil {
		return "", err
	}
	if err := remote.WriteIndex(tag, index, options...); err != nil {
		return "", err
	}
	digest, err := index.Digest()
	return digest.String(), err
}
