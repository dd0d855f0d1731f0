package recipe

import (
	"errors"
	"fmt"
	"strings"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/name"
)

// DefaultHub is in the charts' defaults. It names no real registry, and works only on nodes that have the images loaded.
const DefaultHub Hub = "localhost/mesh-capture"

// Hub is a registry, and the path in it under which the repositories go.
type Hub string

// ParseHub refuses a hub from which no node could pull.
func ParseHub(text string) (Hub, error) {
	const example = "write it like registry.example.com/mesh"
	hub := strings.TrimSuffix(strings.TrimSpace(text), "/")
	switch {
	case hub == "":
		return "", errors.New("the hub is empty; " + example)
	case strings.Contains(hub, "://"):
		return "", fmt.Errorf("hub %q is a URL; %s", hub, example)
	case !namesRegistry(hub + "/"):
		return "", fmt.Errorf("hub %q names no registry; %s", hub, example)
	}
	// This is the parser of the kubelet and the runtimes. It is stricter than the one that pushes.
	parsed, err := reference.ParseNormalizedNamed(hub + "/" + InstallCNI.Name)
	if err != nil || !reference.IsNameOnly(parsed) {
		return "", fmt.Errorf("hub %q is not a registry and a path; %s, in lower case and with no tag", hub, example)
	}
	return Hub(hub), nil
}

// namesRegistry is false of a name that the library would take to a public registry, unasked.
func namesRegistry(image string) bool {
	host, _, hasPath := strings.Cut(image, "/")
	return hasPath && (host == "localhost" || strings.ContainsAny(host, ".:"))
}

// Tag names one version in one of the hub's repositories.
func (h Hub) Tag(repository, label string) (name.Tag, error) {
	tag, err := name.NewTag(string(h)+"/"+repository+":"+label, name.StrictValidation)
	if err != nil {
		return name.Tag{}, fmt.Errorf("hub %q with tag %q: %w", h, label, err)
	}
	return tag, nil
}
