package image

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// maxLinks is how many symbolic links Linux follows in one path.
const maxLinks = 40

// Files returns the regular files and the links that a container of the image would see.
func Files(img v1.Image) (Layer, error) {
	flat := mutate.Extract(img)
	defer flat.Close()
	files := Layer{}
	if err := files.addArchive(flat); err != nil {
		return nil, err
	}
	// A damaged layer is reported only after the archive's end.
	_, err := io.Copy(io.Discard, flat)
	return files, err
}

// addArchive adds the regular files and the links of a tar archive. A hard link becomes a symbolic one.
func (l Layer) addArchive(archive io.Reader) error {
	for r := tar.NewReader(archive); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch at := path.Join("/", header.Name); header.Typeflag {
		case tar.TypeSymlink:
			l[at] = Link(header.Linkname)
		case tar.TypeLink:
			l[at] = Link(path.Join("/", header.Linkname))
		case tar.TypeReg:
			content, err := io.ReadAll(r)
			if err != nil {
				return err
			}
			l[at] = File{Mode: header.FileInfo().Mode().Perm(), Data: content}
		}
	}
}

// Open returns the file at a path, following the symbolic links in each part of it.
func (l Layer) Open(name string) (File, bool) {
	at, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(at, rest[0])
		rest = rest[1:]
		target := l[next].Link
		if target == "" {
			at = next
			continue
		}
		if links++; links > maxLinks {
			return File{}, false
		}
		if path.IsAbs(target) {
			at = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	file, ok := l[at]
	return file, ok
}

// Find returns the path of a file with this base name, in whichever directory.
func (l Layer) Find(base string) (string, bool) {
	var found []string
	for at := range l {
		if path.Base(at) != base {
			continue
		}
		if _, ok := l.Open(at); ok {
			found = append(found, at)
		}
	}
	if len(found) == 0 {
		return "", false
	}
	return slices.Min(found), true
}

// Libraries returns the names of the shared libraries that the file at a path loads, directly or through
// others. It fails if the layer lacks one of them, or the loader.
func (l Layer) Libraries(at string) ([]string, error) {
	loaded := map[string]bool{}
	for queue := []string{at}; len(queue) > 0; queue = queue[1:] {
		file, _ := l.Open(queue[0])
		loader, needed, err := file.linkage()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", queue[0], err)
		}
		if _, ok := l.Open(loader); loader != "" && !ok {
			return nil, fmt.Errorf("%s needs the loader %s, which is missing", queue[0], loader)
		}
		for _, name := range needed {
			if loaded[name] {
				continue
			}
			library, ok := l.Find(name)
			if !ok {
				return nil, fmt.Errorf("%s needs the library %s, which is missing", queue[0], name)
			}
			loaded[name] = true
			queue = append(queue, library)
		}
	}
	return slices.Sorted(maps.Keys(loaded)), nil
}

// linkage returns the loader and the shared libraries that a file names. Both are empty unless it is a
// dynamically linked ELF file.
func (f File) linkage() (loader string, libraries []string, err error) {
	if !bytes.HasPrefix(f.Data, []byte(elf.ELFMAG)) {
		return "", nil, nil
	}
	program, err := elf.NewFile(bytes.NewReader(f.Data))
	if err != nil {
		return "", nil, err
	}
	if section := program.Section(".interp"); section != nil {
		text, err := section.Data()
		if err != nil {
			return "", nil, err
		}
		loader = strings.TrimRight(string(text), "\x00")
	}
	libraries, err = program.ImportedLibraries()
	return loader, libraries, err
}
