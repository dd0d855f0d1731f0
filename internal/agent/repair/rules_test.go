package repair

import (
	"slices"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

func TestAForcedFlavourBeatsWhatThePluginLastReported(t *testing.T) {
	const legacy = netfilter.IptablesLegacy
	for choice, want := range map[backendChoice]netfilter.Backend{
		{configured: legacy}: legacy,
		{configured: legacy, reported: netfilter.IptablesNFT}: legacy,
		{configured: legacy, userNamespace: true}:             netfilter.Nftables,
	} {
		if got := choice.backends(); !slices.Equal(got, []netfilter.Backend{want}) {
			t.Errorf("%+v gave %v, want %s", choice, got, want)
		}
	}
}
