package release

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// FuzzVersion checks that a version is one plain step of a path, and is found again in its archive's address.
func FuzzVersion(f *testing.F) {
	for _, seed := range []string{"1.30.3", ` "v1.31.0-rc.1"`, "1.30", "1.30.3/../x", "1.30.3-a?b", "https://mirror.example/1.30.3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		version, err := parseVersion(text)
		if err != nil {
			return
		}
		if plain := string(version); url.PathEscape(plain) != plain || !filepath.IsLocal(plain) {
			t.Errorf("%q gives the version %q", text, version)
		}
		address, err := ParseURL(Mirror{}.Archive(version))
		if err != nil {
			t.Fatal(err)
		}
		if back, found := (Mirror{}).VersionAt(address); !found || back != version {
			t.Errorf("%v has the version %q, want %q", address, back, version)
		}
	})
}

// FuzzURL checks that plain http is taken only for this machine, and that no message shows a password or a query.
func FuzzURL(f *testing.F) {
	for _, seed := range [][2]string{{"https", "mirror.example/istio"}, {"http", "127.0.0.1:8080"}, {"http", "localhost.example"}, {"HTTP", "[::1]"}, {"file", "/a"}, {"ftp", "a b/%zz"}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, scheme, rest string) {
		const secret = "s3cr3t"
		if strings.Contains(strings.ToLower(scheme+rest), secret) || strings.ContainsAny(scheme, ":/") {
			return
		}
		address, err := ParseURL(scheme + "://user:" + secret + "@" + rest + "?token=" + secret)
		if err != nil {
			if strings.Contains(err.Error(), secret) {
				t.Errorf("the error shows a credential: %v", err)
			}
			return
		}
		host := address.Hostname()
		isLocal := host == "localhost" || strings.HasPrefix(host, "127.") && strings.Trim(host, "0123456789.") == "" || strings.Contains(host, ":")
		if strings.Contains(Show(address), secret) || address.Scheme != "https" && (address.Scheme != "http" || !isLocal) {
			t.Errorf("%v is accepted, and shown as %s", address, Show(address))
		}
	})
}

// FuzzUnpack checks that no entry of an archive makes anything but plain files and folders, or any outside its own folder.
func FuzzUnpack(f *testing.F) {
	f.Add("istio-1.30.3/manifests/profiles/default.yaml", byte(tar.TypeReg), "", []byte("hub: a"))
	f.Add("istio-1.30.3/manifests/charts/../../../escaped", byte(tar.TypeReg), "", []byte("x"))
	f.Add("istio-1.30.3/manifests/charts/link", byte(tar.TypeSymlink), "../..", []byte{})
	f.Add("charts/base/Chart.yaml", byte(tar.TypeReg), "", []byte("x"))
	f.Fuzz(func(t *testing.T, name string, kind byte, link string, content []byte) {
		const chart = "istio-1.30.3/manifests/charts/base/Chart.yaml"
		var archive bytes.Buffer
		packed := gzip.NewWriter(&archive)
		files := tar.NewWriter(packed)
		for _, header := range []tar.Header{{Name: name, Typeflag: kind, Linkname: link}, {Name: chart, Typeflag: tar.TypeReg}} {
			header.Size = int64(len(content))
			if files.WriteHeader(&header) != nil {
				return
			}
			if _, err := files.Write(content); err != nil {
				return
			}
		}
		if err := errors.Join(files.Close(), packed.Close()); err != nil {
			t.Fatal(err)
		}

		outer := t.TempDir()
		inner := filepath.Join(outer, "manifests")
		if err := os.Mkdir(inner, 0o700); err != nil {
			t.Fatal(err)
		}
		into, err := os.OpenRoot(inner)
		if err != nil {
			t.Fatal(err)
		}
		defer into.Close()
		if unpack(t.Context(), "a.tar.gz", bytes.NewReader(archive.Bytes()), into) == nil {
			if got, err := into.ReadFile("charts/base/Chart.yaml"); err != nil || !bytes.Equal(got, content) {
				t.Errorf("the chart has %q (%v), want %q", got, err, content)
			}
		}
		if err := filepath.WalkDir(outer, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && (path != outer && !strings.HasPrefix(path+"/", inner+"/") || !entry.IsDir() && !entry.Type().IsRegular()) {
				t.Errorf("the entry %q made %s, of type %v", name, path, entry.Type())
			}
			return err
		}); err != nil {
			t.Fatal(err)
		}
	})
}

// FuzzPinImages checks that pinning changes only the lines of a hub or a tag, and leaves nothing for a second time.
func FuzzPinImages(f *testing.F) {
	f.Add("global:\n  hub: gcr.io/istio-testing\n  tag: latest # the newest\n")
	f.Add("hub: 'registry.istio.io/testing'\r\ntag: \"latest\"\r\ntag: latest-debug\n# tag: latest")
	root, err := os.OpenRoot(f.TempDir())
	if err != nil {
		f.Fatal(err)
	}
	defer root.Close()
	f.Fuzz(func(t *testing.T, text string) {
		pin := func(text string) string {
			err := errors.Join(root.WriteFile("values.yaml", []byte(text), 0o600), pinImages(root, "1.30.3"))
			pinned, readErr := root.ReadFile("values.yaml")
			if err := errors.Join(err, readErr); err != nil {
				t.Fatal(err)
			}
			return string(pinned)
		}
		pinned := pin(text)
		before, after := strings.Split(text, "\n"), strings.Split(pinned, "\n")
		if len(before) != len(after) || pin(pinned) != pinned {
			t.Fatalf("%q became %q, and then %q", text, pinned, pin(pinned))
		}
		for i, line := range before {
			if key, _, _ := strings.Cut(strings.TrimSpace(line), ":"); line != after[i] && key != "hub" && key != "tag" {
				t.Errorf("%q became %q", line, after[i])
			}
		}
	})
}
