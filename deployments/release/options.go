package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const homepage = "https://github.com/mesh-capture/istio-cni"

// platform is an operating system and an architecture, as Go names them.
type platform struct{ os, arch string }

func (p platform) String() string { return p.os + "-" + p.arch }

type options struct {
	hub     recipe.Hub
	sources recipe.Sources
	// arches are those of the images, and platforms those of the archives.
	arches    []string
	platforms []platform
	// downloads is the URL under which the files in dist will be published.
	downloads *url.URL
	dist      string
	ldflags   string
	// date stands in for the time of day wherever a file has one, so that releasing a commit again gives the same bytes.
	date      time.Time
	overwrite bool
}

func parseOptions(args []string, logins authn.Keychain) (options, error) {
	o := options{sources: recipe.Sources{Logins: logins}}
	flags := flag.NewFlagSet("release", flag.ContinueOnError)
	var (
		hub       = flags.String("hub", "", "the registry and path to push to")
		tag       = flags.String("tag", version.Version, "the tag that the caller expects, which must be the version")
		arches    = flags.String("arches", "amd64 arm64", "the architectures of the images")
		platforms = flags.String("platforms", "linux-amd64 linux-arm64 darwin-amd64 darwin-arm64", "the platforms of the archives")
		downloads = flags.String("download-url", homepage+"/releases/download/v"+version.Version, "where the files will be published, for the krew manifest")
		date      = flags.Int64("date", time.Now().Unix(), "the date of the release, in seconds since 1970")
	)
	o.sources.AddFlags(flags)
	flags.StringVar(&o.dist, "dist", "dist", "the directory for the files")
	flags.StringVar(&o.ldflags, "ldflags", "-s -w", "flags for the linker")
	flags.BoolVar(&o.overwrite, "overwrite", false, "replace this version if the hub has it already")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 || o.sources.Cache == "" || o.dist == "" {
		return o, errors.New("usage: release [flags] -cache DIR -hub HUB")
	}
	o.date = time.Unix(*date, 0).UTC()

	var err error
	if o.hub, err = recipe.ParseHub(*hub); err != nil {
		return o, err
	}
	if *tag != version.Version {
		return o, fmt.Errorf("TAG is %q, but a release is tagged with its version, %s; unset TAG, or use `make push` for images under another tag", *tag, version.Version)
	}
	if o.arches, err = parseList("ARCHES", *arches, slices.Sorted(maps.Keys(recipe.Machines))); err != nil {
		return o, err
	}
	names, err := parseList("PLATFORMS", *platforms, []string{"linux-amd64", "linux-arm64", "darwin-amd64", "darwin-arm64"})
	if err != nil {
		return o, err
	}
	for _, name := range names {
		system, arch, _ := strings.Cut(name, "-")
		o.platforms = append(o.platforms, platform{system, arch})
	}
	o.downloads, err = url.Parse(strings.TrimSpace(*downloads))
	if err != nil || o.downloads.Host == "" || o.downloads.Scheme != "https" && o.downloads.Scheme != "http" {
		return o, fmt.Errorf("DOWNLOAD_URL %q is not a URL; write it like https://downloads.example.com/istio-cni/%s", *downloads, version.Version)
	}
	return o, nil
}

// parseList reads words that spaces or commas separate, and returns them in the order of known.
func parseList(variable, text string, known []string) ([]string, error) {
	choices := "choose from " + strings.Join(known, ", ")
	words := strings.Fields(strings.ReplaceAll(text, ",", " "))
	if len(words) == 0 {
		return nil, fmt.Errorf("%s is empty; %s", variable, choices)
	}
	for _, word := range words {
		if !slices.Contains(known, word) {
			return nil, fmt.Errorf("%s has %q; %s", variable, word, choices)
		}
	}
	return slices.DeleteFunc(slices.Clone(known), func(word string) bool { return !slices.Contains(words, word) }), nil
}
