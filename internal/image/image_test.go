package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func TestLayerHasItsParentsFirstAndKeepsModes(t *testing.T) {
	data, err := Layer{"/tmp": TempDir(), "/a/b/text": Text("hello"), "/a/link": Link("b/text")}.archive()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	r := tar.NewReader(bytes.NewReader(data))
	for header, err := r.Next(); err == nil; header, err = r.Next() {
		got = append(got, strings.TrimSpace(fmt.Sprintf("%s %v %d %s", header.Name, header.FileInfo().Mode(), header.Size, header.Linkname)))
	}
	want := []string{"a/ drwxr-xr-x 0", "a/b/ drwxr-xr-x 0", "a/b/text -rw-r--r-- 5", "a/link Lrwxrwxrwx 0 b/text", "tmp/ dtrwxrwxrwx 0"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSelectRefusesWhatWouldNotRun(t *testing.T) {
	dynamic, err := os.ReadFile(testenv.Program(t, "tar"))
	if err != nil {
		t.Fatal(err)
	}
	packages := &Packages{files: Layer{"/bin/tar": {Data: dynamic}}}
	for pattern, want := range map[string]string{"/bin/t*": "which none of the packages has", "/bin/sh": "no file in the packages matches /bin/sh"} {
		if _, err := packages.Select(pattern); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", pattern, err, want)
		}
	}
}
