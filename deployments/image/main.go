// Command image builds the project's container images from recipe.go, with no container engine, and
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
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const usage = "usage: image [flags] -cache DIR {-out DIR | -push} ARCH=DIR [ARCH=DIR]"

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
		hub   = flags.String("hub", "localhost/mesh-capture", "the registry and path in the images' names")
		label = flags.String("tag", version.Version, "the images' tag")
		cache = flags.String("cache", "", "the directory that keeps downloaded packages")
		out   = flags.String("out", "", "write NAME.tar to this directory, for one architecture")
		push  = flags.Bool("push", false, "push one index of all architectures, with the logins of docker or podman")
	)
	if err := flags.Parse(args); err != nil {
		return err
	}
	platforms, err := parsePlatforms(flags.Args())
	switch {
	case err != nil:
		return err
	case *cache == "" || *push == (*out != "") || len(platforms) == 0:
		return errors.New(usage)
	case !*push && len(platforms) > 1:
		return errors.New("an archive holds one architecture; build each into its own directory, or push them")
	}

	for which := range strings.SplitSeq(*names, ",") {
		build, ok := recipes[which]
		if !ok {
			return fmt.Errorf("there is no image %q; choose install-cni or operator", which)
		}
		tag, err := parseTag(*hub, which, *label)
		if err != nil {
			return err
		}
		images := make([]v1.Image, len(platforms))
		for i, p := range platforms {
			if images[i], err = build(ctx, p, *cache); err != nil {
				return fmt.Errorf("build %s: %w", which, err)
			}
		}
		var result string
		if *push {
			result, err = pushIndex(tag, platforms, images, remote.WithContext(ctx), remote.WithAuthFromKeychain(logins))
		} else {
			result = filepath.Join(*out, which+".tar")
			if err = os.MkdirAll(*out, 0o755); err == nil {
				err = image.Save(result, tag, images[0])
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
		if _, ok := machines[arch]; !ok || bin == "" {
			return nil, fmt.Errorf("%q: write amd64=DIR or arm64=DIR", arg)
		}
		platforms = append(platforms, platform{arch, bin})
	}
	return platforms, nil
}

// parseTag refuses a hub with no host, which the library would send to a public registry.
func parseTag(hub, repository, label string) (name.Tag, error) {
	hub = strings.TrimSuffix(strings.TrimSpace(hub), "/")
	if host, _, _ := strings.Cut(hub, "/"); host != "localhost" && !strings.ContainsAny(host, ".:") {
		return name.Tag{}, fmt.Errorf("hub %q names no registry; write it like registry.example.com/mesh", hub)
	}
	tag, err := name.NewTag(hub + "/" + repository + ":" + label)
	if err != nil {
		return name.Tag{}, fmt.Errorf("hub %q with tag %q: %w", hub, label, err)
	}
	return tag, nil
}

// pushIndex returns the digest of what it pushed.
func pushIndex(tag name.Tag, platforms []platform, images []v1.Image, options ...remote.Option) (string, error) {
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for i, img := range images {
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add: img, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: platforms[i].arch}},
		})
	}
	if err := remote.WriteIndex(tag, index, options...); err != nil {
		return "", err
	}
	digest, err := index.Digest()
	return digest.String(), err
}
