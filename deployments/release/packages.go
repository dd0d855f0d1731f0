package main

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/package-url/packageurl-go"

	"github.com/mesh-capture/istio-cni/internal/image"
)

// distribution is what an image's os-release says, such as debian and 12.
type distribution struct{ id, version string }

// systemPackage is one of the distribution's packages. Advisories go by source, where that has another name.
type systemPackage struct{ format, name, version, arch, source string }

func readDistribution(files image.Layer) distribution {
	for _, at := range []string{"/etc/os-release", "/usr/lib/os-release"} {
		if file, ok := files.Open(at); ok {
			record := fields(string(file.Data), "=")
			return distribution{id: strings.Trim(record["ID"], `"'`), version: strings.Trim(record["VERSION_ID"], `"'`)}
		}
	}
	return distribution{}
}

// readPackages reads the databases of dpkg and apk, and the file for each package that images without dpkg have.
func readPackages(files image.Layer) (found []systemPackage) {
	dpkg := []string{"/var/lib/dpkg/status"}
	for _, at := range slices.Sorted(maps.Keys(files)) {
		if path.Dir(at) == "/var/lib/dpkg/status.d" {
			dpkg = append(dpkg, at)
		}
	}
	for _, record := range records(files, dpkg...) {
		// A package that was removed but not purged stays in the database.
		if status := record["Status"]; record["Package"] != "" && (status == "" || strings.HasSuffix(status, " installed")) {
			source, _, _ := strings.Cut(record["Source"], " ")
			found = append(found, systemPackage{packageurl.TypeDebian, record["Package"], record["Version"], record["Architecture"], source})
		}
	}
	for _, record := range records(files, "/lib/apk/db/installed") {
		if record["P"] != "" {
			found = append(found, systemPackage{packageurl.TypeApk, record["P"], record["V"], record["A"], record["o"]})
		}
	}
	return found
}

// records returns the paragraphs of "key: value" lines in those of the files that exist.
func records(files image.Layer, paths ...string) (all []map[string]string) {
	for _, at := range paths {
		file, _ := files.Open(at)
		for paragraph := range strings.SplitSeq(string(file.Data), "\n\n") {
			all = append(all, fields(paragraph, ":"))
		}
	}
	return all
}

// fields keeps the indentation of a line that continues a value, so such a line never passes for a field.
func fields(text, separator string) map[string]string {
	record := map[string]string{}
	for line := range strings.Lines(text) {
		if key, value, ok := strings.Cut(line, separator); ok {
			record[key] = strings.TrimSpace(value)
		}
	}
	return record
}
