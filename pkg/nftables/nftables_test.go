package nftables

import (
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
)

func TestTextIsWhatNetlinkWrites(t *testing.T) {
	for name, rules := range testnet.Scenarios(t) {
		t.Run(name, func(t *testing.T) {
			text := Text(rules)
			testenv.Golden(t, "testdata/"+name+".nft", text)
			nft, loaded, written := testenv.Program(t, "nft"), testnet.Empty(t), testnet.Empty(t)
			_, loadErr := loaded.Run(string(text), nft, "-f", "-")
			checkErr := loaded.Do(func() error { return Backend{}.Check(t.Context(), rules) })
			createErr := written.Do(func() error { return Backend{}.Create(t.Context(), rules) })
			fromText, listErr := loaded.Run("", nft, "list", "ruleset")
			fromNetlink, _ := written.Run("", nft, "list", "ruleset")
			if err := errors.Join(loadErr, checkErr, createErr, listErr); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(fromText, fromNetlink); diff != "" {
				t.Errorf("nft lists them differently (-text +netlink):\n%s", diff)
			}
		})
	}
}

func TestCreateIsExclusiveAndWhole(t *testing.T) {
	rules, b := testnet.Scenarios(t)["tproxy-dns-dual-stack"], Backend{}
	last := rules[len(rules)-1:]
	err := testnet.Empty(t).Do(func() error {
		if err := b.Create(t.Context(), last); err != nil {
			return err
		}
		if err := b.Create(t.Context(), rules); !errors.Is(err, unix.EEXIST) {
			t.Errorf("creating a table twice gave %v", err)
		}
		return b.Check(t.Context(), last)
	})
	if err != nil {
		t.Error(err)
	}
}
