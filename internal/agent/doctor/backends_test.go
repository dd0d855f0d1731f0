package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func configWith(t *testing.T, entry netconf.Entry) (c Config) {
	testenv.Root(t)
	entry.RunDir = t.TempDir()
	c.Install.Entry = entry
	return c
}

func wantCheck(t *testing.T, got Check, status Status, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if got.Status != status || !strings.Contains(got.Detail+" => "+got.Remedy, part) {
			t.Errorf("got %+v; want %s with %q", got, status, part)
		}
	}
}

func TestEveryKindOfPodIsTriedOnTheForcedFlavour(t *testing.T) {
	testenv.Program(t, "iptables-legacy")
	c := configWith(t, netconf.Entry{ForceIptables: "legacy"})
	wantCheck(t, c.capture(t.Context(), host{}, tryBackends(t.Context())), Pass,
		"port by iptables-legacy", "DNS capture by iptables-legacy", "TPROXY by iptables-legacy", "IPv6 by iptables-legacy")

	bare := host{root: t.TempDir()}
	wantCheck(t, c.hostBackends(bare), Fail, "the backend is iptables-legacy", "=> unset FORCE_IPTABLES_BINARY")
	c.Install.Entry.ForceIptables = ""
	wantCheck(t, c.hostBackends(bare), Pass, "no iptables")
}

func TestAKindOfPodThatCannotBeCapturedIsAWarning(t *testing.T) {
	c, programs := configWith(t, netconf.Entry{ForceIptables: "nft"}), t.TempDir()
	if err := os.Symlink(testenv.Program(t, "iptables-nft-restore"), filepath.Join(programs, "iptables-nft-restore")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", programs)
	wantCheck(t, c.capture(t.Context(), host{}, tryBackends(t.Context())), Warn,
		"TPROXY by iptables-nft", "a pod with IPv6 would be refused", "ip6tables-nft-restore", "=> install iptables")
}
