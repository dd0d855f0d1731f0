package recipe

import (
	"strings"
	"testing"
)

func TestAHubIsARegistryAndAPath(t *testing.T) {
	for text, want := range map[string]Hub{
		"registry.example.com/mesh": "registry.example.com/mesh", " registry.example.com/a/b/ ": "registry.example.com/a/b",
		"registry.example.com": "registry.example.com", "localhost:5000": "localhost:5000", "[::1]:5000/mesh": "[::1]:5000/mesh",
		string(DefaultHub): DefaultHub,
	} {
		hub, err := ParseHub(text)
		if err != nil || hub != want {
			t.Errorf("%q: got %q, %v; want %q", text, hub, err, want)
			continue
		}
		host, _, _ := strings.Cut(string(want), "/")
		if tag, err := hub.Tag("operator", "1"); err != nil || tag.String() != string(want)+"/operator:1" || tag.RegistryStr() != host {
			t.Errorf("%q: the tag is %s in the registry %s, %v", text, tag, tag.RegistryStr(), err)
		}
	}
	for text, want := range map[string]string{
		" ": "is empty", "mesh": "names no registry", "/mesh": "names no registry", "mesh/a.b": "names no registry",
		"oci://registry.example.com/mesh": "is a URL", "https://registry.example.com": "is a URL",
		"registry.example.com/Mesh": "in lower case", "registry.example.com/mesh:1": "with no tag", "registry.example.com//mesh": "is not a registry",
		"registry.example.com/a b": "is not a registry", "registry.example.com:port/mesh": "is not a registry", "me:secret@registry.example.com": "is not a registry",
	} {
		if _, err := ParseHub(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}
