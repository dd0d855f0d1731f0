package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const (
	checksumsFile = "SHA256SUMS"
	// digestsFile lists what was pushed, for signing it. The checksums cover it, so their signature vouches for all of a release.
	digestsFile = "digests.txt"
)

// deliver adds the list of what was pushed and the checksums, and moves the files to dist.
func (r *release) deliver(pushed []string) error {
	if err := os.WriteFile(filepath.Join(r.outDir(), digestsFile), []byte(strings.Join(pushed, "\n")+"\n"), 0o644); err != nil {
		return err
	}
	files, err := os.ReadDir(r.outDir())
	if err != nil {
		return err
	}
	var sums strings.Builder
	for _, file := range files {
		if file.Name() == checksumsFile { // that of hack/dist, which covers only its own files
			continue
		}
		from, to := filepath.Join(r.outDir(), file.Name()), filepath.Join(r.dist, file.Name())
		sum, err := checksum(from)
		if err != nil {
			return err
		}
		fmt.Fprintf(&sums, "%s  %s\n", sum, file.Name())
		if err := os.Rename(from, to); err != nil {
			return err
		}
		fmt.Fprintln(r.progress, "wrote", to)
	}
	to := filepath.Join(r.dist, checksumsFile)
	if err := os.WriteFile(to, []byte(sums.String()), 0o644); err != nil {
		return err
	}
	fmt.Fprintln(r.progress, "wrote", to)
	return nil
}

func checksum(file string) (string, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%x", sha256.Sum256(data)), nil
}
