package suggest

import "testing"

func TestNearest(t *testing.T) {
	names := []string{"includeOutboundPorts", "includeInboundPorts", "hub", "tag"}
	for word, want := range map[string]string{
		"includeOutbondPorts": "includeOutboundPorts",
		"INCLUDEINBOUNDPORTS": "includeInboundPorts",
		"tga":                 "tag",
		"resources":           "",
	} {
		if got, ok := Nearest(word, names); got != want || ok != (want != "") {
			t.Errorf("%s: got %q, %v; want %q", word, got, ok, want)
		}
	}
}
