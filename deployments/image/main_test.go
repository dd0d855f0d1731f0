package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/pem"
	"errors"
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
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/mesh-capture/istio-cni/deployments/internal/recipe"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// binaries returns ARCH=DIR for programs that are only a header. The e2e tests run the real ones.
func binaries(t *testing.T, arch string) string {
	t.Helper()
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(recipe.Machines[arch]), Version: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	data, err := binary.Append(nil, binary.LittleEndian, header)
	dir := t.TempDir()
	for _, program := range []string{"install-cni", "istio-cni", "istio-iptables", "istio-operator"} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, program), data, 0o600))
	}
	if err != nil {
		t.Fatal(err)
	}
	return arch + "=" + dir
}

func build(t *testing.T, args ...string) error {
	t.Helper()
	testenv.Program(t, "apt-get")
	noLogins := authn.NewMultiKeychain()
	return run(t.Context(), append([]string{"-cache", filepath.Join(testenv.ToolsDir(), "debian")}, args...), noLogins, io.Discard)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// executables maps each executable file and each link to its machine; for a link that is EM_NONE.
func executables(t *testing.T, img v1.Image) map[string]elf.Machine {
	t.Helper()
	files := mutate.Extract(img)
	defer files.Close()
	found := map[string]elf.Machine{}
	for r := tar.NewReader(files); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return found
		}
		switch at := "/" + must(header, err).Name; {
		case header.Typeflag == tar.TypeSymlink:
			found[at] = elf.EM_NONE
		case header.Typeflag == tar.TypeReg && header.Mode&0o111 != 0:
			found[at] = must(elf.NewFile(bytes.NewReader(must(io.ReadAll(r))))).Machine
		}
	}
}

func TestPushGivesEachArchitectureItsOwnPrograms(t *testing.T) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	hub := strings.TrimPrefix(server.URL, "http://") + "/mesh"
	if err := build(t, "-push", "-hub", hub+"/", "-tag", "test", binaries(t, "amd64"), binaries(t, "arm64")); err != nil {
		t.Fatal(err)
	}

	cni := []string{"/usr/local/bin/install-cni", "/usr/local/bin/istio-iptables", "/opt/cni/bin/istio-cni", "/usr/sbin/xtables-nft-multi", "/usr/sbin/xtables-legacy-multi"}
	for _, program := range []string{"iptables-nft", "iptables-legacy", "ip6tables-nft", "ip6tables-legacy"} {
		cni = append(cni, "/usr/sbin/"+program, "/usr/sbin/"+program+"-save", "/usr/sbin/"+program+"-restore")
	}
	slices.Sort(cni)
	for repository, want := range map[string][]string{"install-cni": cni, "operator": {"/usr/local/bin/istio-operator", "/usr/local/bin/operator"}} {
		for arch, machine := range recipe.Machines {
			img := must(remote.Image(must(name.NewTag(hub+"/"+repository+":test")), remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch})))
			if err := validate.Image(img); err != nil {
				t.Error(err)
			}
			var programs []string
			for file, got := range executables(t, img) {
				if got != elf.EM_NONE && got != machine {
					t.Errorf("%s for %s: %s is for %v", repository, arch, file, got)
				}
				if strings.HasSuffix(path.Dir(file), "bin") {
					programs = append(programs, file)
				}
			}
			if slices.Sort(programs); !slices.Equal(programs, want) { // so there is no shell
				t.Errorf("%s for %s has\n%v, want\n%v", repository, arch, programs, want)
			}
		}
	}
}

func TestArchivesAreReproducibleAndHaveTheChartsNames(t *testing.T) {
	first, second := t.TempDir(), filepath.Join(t.TempDir(), "new")
	if err := errors.Join(build(t, "-out", first, binaries(t, "amd64")), build(t, "-out", second, binaries(t, "amd64"))); err != nil {
		t.Fatal(err)
	}
	for repository, user := range map[string]string{"install-cni": "", "operator": "1337:1337"} {
		archive := filepath.Join(first, repository+".tar")
		if !bytes.Equal(must(os.ReadFile(archive)), must(os.ReadFile(filepath.Join(second, repository+".tar")))) {
			t.Errorf("two builds of %s differ", repository)
		}
		tag := must(name.NewTag("localhost/mesh-capture/" + repository + ":" + version.Version))
		if got := must(must(tarball.ImageFromPath(archive, &tag)).ConfigFile()).Config.User; got != user {
			t.Errorf("%s runs as %q, want %q", repository, got, user)
		}
	}
}

func TestTheControllerHasPublicRoots(t *testing.T) {
	out := t.TempDir()
	if err := build(t, "-images", "operator", "-out", out, binaries(t, "amd64")); err != nil {
		t.Fatal(err)
	}
	files := mutate.Extract(must(tarball.ImageFromPath(filepath.Join(out, "operator.tar"), nil)))
	defer files.Close()
	r := tar.NewReader(files)
	for must(r.Next()).Name != "etc/ssl/certs/ca-certificates.crt" { // the first place where Go looks
		continue
	}
	roots := 0
	for block, rest := pem.Decode(must(io.ReadAll(r))); block != nil; block, rest = pem.Decode(rest) {
		roots++
	}
	if roots < 100 {
		t.Errorf("the bundle has %d certificates", roots)
	}
}

func TestMistakesAreRefusedAndWriteNothing(t *testing.T) {
	amd64 := binaries(t, "amd64")
	for want, args := range map[string][]string{
		"is not a static linux/arm64 program": {strings.Replace(amd64, "amd64=", "arm64=", 1)},
		"`make image` builds it":              {"amd64=" + t.TempDir()},
		"write amd64=DIR":                     {"riscv64=bin"},
		"one architecture":                    {amd64, binaries(t, "arm64")},
		"names no registry":                   {"-hub", "mesh", amd64},
		`with tag "a b"`:                      {"-tag", "a b", amd64},
		`no image "agent"`:                    {"-images", "agent", amd64},
		"usage":                               nil,
	} {
		out := t.TempDir()
		if err := build(t, append([]string{"-out", out}, args...)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", args, err, want)
		}
		if files := must(os.ReadDir(out)); len(files) > 0 {
			t.Errorf("%v wrote %v", args, files)
		}
	}
}
