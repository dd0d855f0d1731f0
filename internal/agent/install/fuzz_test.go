package install

import (
	"fmt"
	"testing"
)

// FuzzRuntimeVersion checks that only a runtime's name and its first two numbers decide whether a drop-in alone is relied on.
func FuzzRuntimeVersion(f *testing.F) {
	f.Add("containerd", uint8(2), uint8(1), "4-k3s1")
	f.Add("containerd", uint8(1), uint8(7), "27+bottlerocket")
	f.Add("containerd", uint8(2), uint8(0), "0-rc.3")
	f.Add("cri-o", uint8(1), uint8(35), "0-2.rhaos4.22.git1a2b3c4.el9")
	f.Add("docker", uint8(28), uint8(3), "99999999999999999999")
	f.Fuzz(func(t *testing.T, name string, major, minor uint8, rest string) {
		runtime := Runtime(fmt.Sprintf("%s://%d.%d.%s", name, major, minor, rest))
		if runtime.name() != name {
			return // the name holds a version of its own
		}
		want := mayReadDropIns
		switch number := int(major)*1000 + int(minor); {
		case name == "containerd" && number >= 2001, name == "cri-o" && number >= 1035:
			want = readsDropIns
		case name == "containerd" && number < 2000, name == "cri-o" && number < 1033:
			want = ignoresDropIns
		}
		// Doubt is safe, since the agent then writes both forms. It is allowed where the third number is too large.
		if got := runtime.dropIns(); got != want && (got != mayReadDropIns || len(rest) < 10) {
			t.Errorf("%q gives %v, want %v", runtime, got, want)
		}
	})
}
