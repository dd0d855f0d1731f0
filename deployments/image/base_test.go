package main

import (
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/image"
)

func TestStartingFromABaseImage(t *testing.T) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	hub, amd64 := strings.TrimPrefix(server.URL, "http://"), binaries(t, "amd64")

	// The bases have Debian's real iptables and roots, in OCI's format and with the settings of another program.
	debian := t.TempDir()
	if err := build(t, "-out", debian, amd64); err != nil {
		t.Fatal(err)
	}
	filesOf := func(which string) image.Layer {
		return must(image.Files(must(tarball.ImageFromPath(filepath.Join(debian, which+".tar"), nil))))
	}
	iptables := filesOf("install-cni")
	scratch := mutate.ConfigMediaType(mutate.MediaType(must(image.Build("amd64", v1.Config{})), types.OCIManifestSchema1), types.OCIConfigJSON)
	settings := v1.Config{User: "65532", Cmd: []string{"sh"}, Env: []string{"PATH=/sbin:/usr/sbin", "TZ=UTC"}, Labels: map[string]string{"vendor": "another"}}
	withIptables, withRoots := must(image.Extend(scratch, settings, iptables)), must(image.Extend(scratch, settings, filesOf("operator")))
	push := func(repository string, img v1.Image) string {
		if err := remote.Write(must(name.NewTag(hub+"/"+repository+":1")), img); err != nil {
			t.Fatal(err)
		}
		return hub + "/" + repository + ":1"
	}
	without := func(file string) string {
		at, ok := iptables.Find(file)
		if !ok {
			t.Fatalf("the base has no %s", file)
		}
		whiteout := image.Layer{path.Join(path.Dir(at), ".wh."+file): image.Text("")}
		return push("without-"+strings.ToLower(file), must(image.Extend(withIptables, settings, whiteout)))
	}
	base, roots := push("iptables", withIptables), push("roots", withRoots)

	cache := t.TempDir()
	t.Setenv("PATH", "") // as on a machine that is not Debian
	buildWithoutApt := func(args ...string) error {
		return run(t.Context(), append([]string{"-cache", cache}, args...), authn.NewMultiKeychain(), io.Discard)
	}

	t.Run("keeps its files and variables, and nothing else", func(t *testing.T) {
		if err := buildWithoutApt("-base", base, "-operator-base", roots, "-push", "-hub", hub, "-tag", "1", amd64); err != nil {
			t.Fatal(err)
		}
		for which, want := range map[string]struct {
			base       v1.Image
			user, path string
		}{"install-cni": {withIptables, "", "PATH=/usr/local/bin:/usr/sbin:/sbin"}, "operator": {withRoots, "1337:1337", "PATH=/usr/local/bin:/sbin:/usr/sbin"}} {
			pushed := must(remote.Get(must(name.NewTag(hub + "/" + which + ":1"))))
			img := must(pushed.Image())
			config, layers := must(img.ConfigFile()).Config, must(img.Manifest()).Layers
			if config.User != want.user || config.Cmd != nil || config.Labels["vendor"] != "" || !slices.Equal(config.Env, []string{"TZ=UTC", want.path}) ||
				config.Labels[recipe.BaseDigestLabel] != must(want.base.Digest()).String() {
				t.Errorf("%s has the settings %+v", which, config)
			}
			if pushed.MediaType != types.OCIImageIndex || len(layers) != 2 || layers[0].Digest != must(want.base.Manifest()).Layers[0].Digest || layers[1].MediaType != types.OCILayer {
				t.Errorf("%s is a %s with the layers %+v", which, pushed.MediaType, layers)
			}
		}
	})

	t.Run("is refused if the programs could not work in it", func(t *testing.T) {
		for want, args := range map[string][]string{
			"name a base image with BASE":               {amd64},
			"is not a full reference":                   {"-base", "debian:12", amd64},
			"check its name, your login":                {"-base", hub + "/missing:1", amd64},
			"is for linux/amd64 only":                   {"-base", base, binaries(t, "arm64")},
			"its PATH has no iptables-nft, ":            {"-base", roots, amd64},
			"its PATH has no iptables-legacy, ":         {"-base", without("xtables-legacy-multi"), amd64},
			"needs the library libmnl.so.0":             {"-base", without("libmnl.so.0"), amd64},
			"lacks the extensions owner":                {"-base", without("libxt_owner.so"), amd64},
			"an image that has them with OPERATOR_BASE": {"-base", base, amd64},
		} {
			out := t.TempDir()
			if err := buildWithoutApt(append([]string{"-out", out}, args...)...); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%v: got %v, want an error with %q", args, err, want)
			}
			if files := must(os.ReadDir(out)); len(files) > 0 {
				t.Errorf("%v wrote %v", args, files)
			}
		}
	})
}
