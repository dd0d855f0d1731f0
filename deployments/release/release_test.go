package main

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/mesh-capture/istio-cni/internal/version"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func serve(t *testing.T, handler http.Handler) (host string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// A whole release takes minutes, and is tested in test/release.
func TestMistakesAreRefusedBeforeAnyWork(t *testing.T) {
	host := serve(t, registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	locked := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	}))
	if err := remote.Write(must(name.NewTag(host+"/old/charts/istio-operator:"+version.Version)), empty.Image); err != nil {
		t.Fatal(err)
	}
	hub, missingBase := host+"/mesh", host+"/missing:1"
	t.Setenv("PATH", "") // any work would fail with another error

	for want, args := range map[string][]string{
		"the hub is empty":                     nil,
		"is a URL":                             {"-hub", "oci://" + hub},
		"a release is tagged with its version": {"-hub", hub, "-tag", "latest"},
		`ARCHES has "riscv64"`:                 {"-hub", hub, "-arches", "amd64,riscv64"},
		"ARCHES is empty":                      {"-hub", hub, "-arches", " "},
		`PLATFORMS has "windows-amd64"`:        {"-hub", hub, "-platforms", "windows-amd64"},
		`DOWNLOAD_URL "dist" is not a URL`:     {"-hub", hub, "-download-url", "dist"},
		"`docker login " + locked + "`":        {"-hub", locked + "/mesh"},
		"is released already":                  {"-hub", host + "/old"},
		"pull the base image":                  {"-hub", host + "/old", "-overwrite", "-base", missingBase},
	} {
		dist := filepath.Join(t.TempDir(), "dist")
		err := run(t.Context(), append([]string{"-cache", t.TempDir(), "-dist", dist}, args...), authn.NewMultiKeychain(), io.Discard)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", args, err, want)
		}
		if _, err := os.Stat(dist); err == nil {
			t.Errorf("%v made %s", args, dist)
		}
	}
}
