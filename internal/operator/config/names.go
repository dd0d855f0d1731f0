package config

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/distribution/reference"
	"k8s.io/apimachinery/pkg/util/validation"
)

var (
	tagForm         = regexp.MustCompile(`^\w[\w.-]{0,127}$`)
	gatewayNameForm = regexp.MustCompile(`^[a-z0-9.-]{1,254}$`)
)

func checkHub(hub string) error {
	if _, err := reference.WithName(hub + "/image"); err != nil {
		return fmt.Errorf("%q is not an image registry and path; write it like registry.example.com/mesh, with no scheme, tag or final slash", hub)
	}
	return nil
}

func checkTag(tag string) error {
	// A digest may follow, as in 1.22.0@sha256:...
	name, digest, pinned := strings.Cut(tag, "@")
	if !tagForm.MatchString(name) || pinned && reference.DigestRegexp.FindString(digest) != digest {
		return fmt.Errorf("%q is not an image tag; use up to 128 letters, digits, dots, dashes and underscores, like 1.22.0", tag)
	}
	return nil
}

func checkLabel(name string) error {
	if len(validation.IsDNS1123Label(name)) > 0 {
		return fmt.Errorf("%q is not a DNS label; use up to 63 lower-case letters, digits and inner dashes, like canary or 1-22", name)
	}
	return nil
}

func checkGatewayName(name string) error {
	if !gatewayNameForm.MatchString(name) {
		return fmt.Errorf("%q is not a gateway name; use lower-case letters, digits, dots and dashes", name)
	}
	return nil
}

// reasons turns the findings of a Kubernetes validator into an error.
func reasons(text string, findings []string) error {
	if len(findings) == 0 {
		return nil
	}
	return fmt.Errorf("%q: %s", text, findings[0])
}
