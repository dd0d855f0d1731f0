// Package image assembles container images from files, with no container engine. The same files
// always give the same digest.
package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// File is a regular file, a symbolic link if Link is set, or a directory if Mode says so.
type File struct {
	Mode fs.FileMode
	Data []byte
	Link string
}

// Layer maps absolute paths to files. Root owns them all, and their parent directories are implied.
type Layer map[string]File

// Text is a world-readable file.
func Text(text string) File { return File{Mode: 0o644, Data: []byte(text)} }

// Link is a symbolic link.
func Link(target string) File { return File{Mode: 0o777, Link: target} }

// TempDir is a directory that anyone may write to.
func TempDir() File { return File{Mode: fs.ModeDir | fs.ModeSticky | 0o777} }

// AddProgram copies the file at from into the layer as an executable.
func (l Layer) AddProgram(to, from string) error {
	data, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	l[to] = File{Mode: 0o755, Data: data}
	return nil
}

func (l Layer) archive() ([]byte, error) {
	all := maps.Clone(l)
	for file := range l {
		for dir := path.Dir(file); dir != "/"; dir = path.Dir(dir) {
			if _, ok := all[dir]; !ok {
				all[dir] = File{Mode: fs.ModeDir | 0o755}
			}
		}
	}
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, at := range slices.Sorted(maps.Keys(all)) {
		file := all[at]
		header := &tar.Header{Name: strings.TrimPrefix(at, "/"), Mode: int64(file.Mode.Perm()), Size: int64(len(file.Data))}
		switch {
		case file.Link != "":
			header.Typeflag, header.Linkname = tar.TypeSymlink, file.Link
		case file.Mode.IsDir():
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		}
		if file.Mode&fs.ModeSticky != 0 {
			header.Mode |= 0o1000
		}
		if err := w.WriteHeader(header); err != nil {
			return nil, fmt.Errorf("%s: %w", at, err)
		}
		if _, err := w.Write(file.Data); err != nil {
			return nil, fmt.Errorf("%s: %w", at, err)
		}
	}
	err := w.Close()
	return out.Bytes(), err
}

// Build makes a Linux image for a GOARCH.
func Build(arch string, config v1.Config, layers ...Layer) (v1.Image, error) {
	scratch, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return nil, err
	}
	return Extend(scratch, config, layers...)
}

// Extend puts layers on top of an image, and replaces all of its settings with config.
func Extend(base v1.Image, config v1.Config, layers ...Layer) (v1.Image, error) {
	img, err := mutate.Config(base, config)
	if err != nil {
		return nil, err
	}
	// Some registries and runtimes refuse an image that mixes Docker's media types with OCI's.
	format, err := base.MediaType()
	if err != nil {
		return nil, err
	}
	layerType := types.DockerLayer
	if format == types.OCIManifestSchema1 {
		layerType = types.OCILayer
	}
	for _, files := range layers {
		data, err := files.archive()
		if err != nil {
			return nil, err
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithCompressedCaching, tarball.WithMediaType(layerType))
		if err != nil {
			return nil, err
		}
		if img, err = mutate.AppendLayers(img, layer); err != nil {
			return nil, err
		}
	}
	return img, nil
}

// Index joins images for different architectures under one name.
func Index(images ...v1.Image) (v1.ImageIndex, error) {
	var index v1.ImageIndex = empty.Index
	indexType := types.DockerManifestList
	for _, img := range images {
		config, err := img.ConfigFile()
		if err != nil {
			return nil, err
		}
		format, err := img.MediaType()
		if err != nil {
			return nil, err
		}
		if format == types.OCIManifestSchema1 {
			indexType = types.OCIImageIndex
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: img, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	return mutate.IndexMediaType(index, indexType), nil
}

// Save writes an archive that ctr, docker, podman and kind load. It appears whole or not at all.
func Save(file string, tag name.Tag, img v1.Image) error {
	partial := file + ".partial"
	defer os.Remove(partial)
	if err := tarball.WriteToFile(partial, tag, img); err != nil {
		return err
	}
	return os.Rename(partial, file)
}
