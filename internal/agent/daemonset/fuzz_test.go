package daemonset

import (
	_ "crypto/sha256" // for the digests in references
	"strings"
	"testing"

	"github.com/distribution/reference"
)

// FuzzImageTag checks that an image's tag is read as a container runtime reads it.
func FuzzImageTag(f *testing.F) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for _, seed := range []string{"install-cni", "istio/install-cni:1.27.3-distroless", "localhost:5000/cni", "[2001:db8::1]:5000/a/cni:v0.1.0" + digest, "cni" + digest} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, image string) {
		got := blueprint{image: image}.tag()
		parsed, err := reference.Parse(image)
		if err != nil {
			return
		}
		want := ""
		if tagged, hasTag := parsed.(reference.Tagged); hasTag {
			want = tagged.Tag()
		}
		if got != want {
			t.Errorf("the tag of %q is %q, want %q", image, got, want)
		}
	})
}
