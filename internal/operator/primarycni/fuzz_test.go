package primarycni

import (
	"reflect"
	"strings"
	"testing"
)

// FuzzCilium checks that a setting counts as on only if it says true, however that is spaced or capitalised.
func FuzzCilium(f *testing.F) {
	f.Add("true", " True\n", "false", "strict", "")
	f.Add("TRUE", "yes", "true", "true", "true")
	f.Fuzz(func(t *testing.T, exclusive, masquerade, socket, replacement, hostOnly string) {
		typed := map[string]string{
			"cni-exclusive": exclusive, "enable-bpf-masquerade": masquerade,
			"bpf-lb-sock": socket, "kube-proxy-replacement": replacement, "bpf-lb-sock-hostns-only": hostOnly,
		}
		clean := map[string]string{}
		for key, value := range typed {
			if strings.ToLower(strings.TrimSpace(value)) == "true" {
				clean[key] = "true"
			}
		}
		mode := Mode{Plugin: true, Ambient: true}
		if got, want := Cilium(typed, mode), Cilium(clean, mode); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v, and %q gives %+v", typed, got, clean, want)
		}
	})
}
