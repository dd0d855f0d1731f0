package image

import (
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

func TestFilesAreFoundAsAContainerWouldFindThem(t *testing.T) {
	img, err := Build("amd64", v1.Config{},
		Layer{"/usr/sbin/multi": Text("old"), "/usr/sbin/gone": Text("gone")},
		Layer{
			"/usr/sbin/multi": Text("new"), "/usr/sbin/.wh.gone": Text(""),
			"/sbin": Link("usr/sbin"), "/usr/sbin/tool": Link("/etc/alternatives/tool"), "/etc/alternatives/tool": Link("../../sbin/multi"),
			"/loop": Link("loop"), "/dangling": Link("nowhere"),
		})
	if err != nil {
		t.Fatal(err)
	}
	files, err := Files(img)
	if err != nil {
		t.Fatal(err)
	}
	for at, want := range map[string]string{"/usr/sbin/multi": "new", "/sbin/tool": "new", "/sbin/gone": "", "/loop": "", "/dangling": "", "/usr": ""} {
		if file, ok := files.Open(at); string(file.Data) != want || ok != (want != "") {
			t.Errorf("%s: got %q, %v; want %q", at, file.Data, ok, want)
		}
	}
	if at, ok := files.Find("dangling"); ok {
		t.Errorf("found %s, which leads nowhere", at)
	}
}
