package main

import (
	"maps"
	"slices"
	"testing"

	cdx "github.com/CycloneDX/cyclonedx-go"

	"github.com/mesh-capture/istio-cni/internal/image"
)

// These are the databases that a base image may have. test/release checks the SBOMs of the real images.
func TestEachKindOfPackageDatabaseIsListed(t *testing.T) {
	for _, tc := range []struct {
		files image.Layer
		want  []string
	}{
		{image.Layer{
			"/etc/os-release":     image.Link("../usr/lib/os-release"),
			"/usr/lib/os-release": image.Text("ID=debian\nVERSION_ID=\"12\"\n"),
			"/var/lib/dpkg/status": image.Text("Package: libc6\nStatus: install ok installed\nSource: glibc (2.36-9)\nVersion: 2.36-9+b1\nArchitecture: amd64\n" +
				"Description: a library\n Version: not this\n\nPackage: removed\nStatus: deinstall ok config-files\nVersion: 1\n"),
			"/var/lib/dpkg/status.d/netbase":         image.Text("Package: netbase\nVersion: 6.4\nArchitecture: all\n"),
			"/var/lib/dpkg/status.d/netbase.md5sums": image.Text("0123  etc/protocols\n"),
		}, []string{
			"os:debian-12",
			"pkg:deb/debian/libc6@2.36-9%2Bb1?arch=amd64&distro=debian-12&upstream=glibc",
			"pkg:deb/debian/netbase@6.4?arch=all&distro=debian-12",
		}},
		{image.Layer{
			"/etc/os-release":       image.Text("ID=alpine\nVERSION_ID=3.22.0\n"),
			"/lib/apk/db/installed": image.Text("P:libxtables\nV:1.8.11-r1\nA:x86_64\no:iptables\np:so:libxtables.so.12\n\n"),
		}, []string{"os:alpine-3.22.0", "pkg:apk/alpine/libxtables@1.8.11-r1?arch=x86_64&distro=alpine-3.22.0&upstream=iptables"}},
		{image.Layer{}, nil},
	} {
		in := inventory{components: map[string]cdx.Component{}, holds: map[string][]string{}}
		in.addSystemPackages("image", tc.files)
		if got := slices.Sorted(maps.Keys(in.components)); !slices.Equal(got, tc.want) {
			t.Errorf("got %q, want %q", got, tc.want)
		}
	}
}
