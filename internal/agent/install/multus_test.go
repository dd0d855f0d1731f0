package install

import (
	"encoding/json"
	"os"
	"path"
	"strings"
	"testing"
)

const (
	multusFile = "00-multus.conf"
	singleFile = "10-a.conf"
	aSingle    = `{"cniVersion":"0.4.0","name":"a","type":"bridge"}`
)

// startThinMultus writes Multus's file as its entry point does, with a compact copy of the first other file.
func (n *node) startThinMultus() {
	n.t.Helper()
	dir, err := n.ReadDir()
	n.must(err)
	first, _ := find(dir.Files, func(f ConfFile) bool { return !strings.HasPrefix(f.Name, multusFile) })
	var network map[string]any
	n.must(json.Unmarshal(first.Data, &network))
	compact, err := json.Marshal(network)
	n.must(err)
	n.write(n.BinDir+"/multus", "")
	n.write(n.conf(multusFile), "{\n  \"name\": \"multus-cni-network\",\n  \"type\": \"multus\",\n  \"delegates\": [\n    "+string(compact)+"\n  ]\n}\n")
}

// delegated describes the network that Multus runs.
func (n *node) delegated() string {
	n.t.Helper()
	var multus struct {
		Delegates      []json.RawMessage
		ClusterNetwork string
	}
	n.must(json.Unmarshal([]byte(read(n.conf(multusFile))), &multus))
	if name := path.Base(multus.ClusterNetwork); multus.ClusterNetwork != "" {
		return networkIn(name, read(n.conf(name)))
	}
	if strings.Contains(string(multus.Delegates[0]), `"plugins"`) {
		return networkIn("a.conflist", string(multus.Delegates[0]))
	}
	return networkIn("a.conf", string(multus.Delegates[0]))
}

func TestThinMultus(t *testing.T) {
	for name, text := range map[string]string{primaryFile: listNamed("a"), singleFile: aSingle} {
		for _, known := range []Surroundings{containerd1, containerd2} {
			for _, restarts := range []bool{false, true} {
				n := newNode(t, "")
				n.write(n.conf(name), text)
				n.startThinMultus()
				before, network := n.snapshot(), n.delegated()
				in := n.installerOn(known)
				n.sync(in, FormMultus)
				n.wantLoaded(n.delegated(), network+" istio-cni")
				if restarts {
					// Multus may remove its file when it stops. Its next copy must have the plugin from the start.
					n.must(os.Remove(n.conf(multusFile)))
					n.must(in.Sync().Err)
					n.startThinMultus()
					n.wantLoaded(n.delegated(), network+" istio-cni")
				}
				if again := in.Sync(); again.Wrote || again.Err != nil {
					t.Errorf("%s: there was more to do: %+v", name, again)
				}
				n.uninstall()
				n.unchangedSince(before)
			}
		}
	}
}

func TestThinMultusWhoseOriginalIsGone(t *testing.T) {
	n := newListNode(t)
	n.startThinMultus()
	n.must(os.Rename(n.conf(primaryFile), n.conf(primaryFile+".old"))) // its --rename-conf-file
	n.sync(n.installerOn(containerd2), FormMultus)
	n.wantLoaded(n.delegated(), byBlock)
}

func TestThickMultus(t *testing.T) {
	for _, confName := range []string{"", "10-calico.conflist"} {
		n := newNode(t, "multus-thick")
		n.ConfName = confName
		before, network := n.snapshot(), n.delegated()
		n.sync(n.installerOn(containerd1), FormMultus)
		n.wantLoaded(n.delegated(), network+" istio-cni")
		n.wantLoaded(n.snapshot()["/"+multusFile], before["/"+multusFile])
		n.uninstall()
		n.unchangedSince(before)
	}
}

func TestThickMultusInFrontOfASinglePlugin(t *testing.T) {
	n := newNode(t, "")
	n.write(n.conf(singleFile), aSingle)
	n.write(n.conf(multusFile), `{"name":"m","clusterNetwork":"/host/etc/cni/net.d/10-a.conf","type":"multus-shim"}`)
	before := n.snapshot()
	in := n.installerOn(containerd2)
	n.sync(in, FormMultus)
	n.sync(in, FormMultus)
	n.wantLoaded(n.delegated(), "a 0.4.0: bridge istio-cni")
	n.uninstall()
	n.unchangedSince(before)
}

func TestAListThatHoldsMultusIsChainedAfterIt(t *testing.T) {
	multus := func(network string) string {
		return `{"cniVersion":"1.0.0","name":"m","plugins":[{"type":"multus","delegates":[` + network + `]}]}`
	}
	for known, want := range map[Surroundings]string{containerd1: "m 1.0.0: multus istio-cni", containerd2: "m 1.0.0: multus istio-cni-dropin"} {
		// Multus arrives after us, and copies our block.
		n := newListNode(t)
		n.sync(n.installerOn(containerd1), FormInline)
		n.write(n.conf("00-multus.conflist"), multus(read(n.conf(primaryFile))))
		n.must(n.installerOn(known).Sync().Err)
		n.wantLoaded(n.loadedWithDropIns(), want)
		if text := read(n.conf("00-multus.conflist")); !strings.Contains(text, listNamed("a")) {
			t.Errorf("the embedded network would run the plugin a second time:\n%s", text)
		}
		n.uninstall()
		n.wantLoaded(read(n.conf("00-multus.conflist")), multus(listNamed("a")))
	}
}

func TestThePluginStaysWhileMultusHasRemovedItsList(t *testing.T) {
	n := newListNode(t)
	n.write(n.conf("00-multus.conflist"), `{"cniVersion":"1.0.0","name":"m","plugins":[{"type":"multus","delegates":[`+listNamed("a")+`]}]}`)
	n.sync(n.installerOn(containerd2), FormDropIn)
	n.must(os.Remove(n.conf("00-multus.conflist")))
	n.wantLoaded(n.loadedWithDropIns(), byDropIn)
}

func TestWithNoDropInMultussNextListHasThePluginFromTheStart(t *testing.T) {
	n := newListNode(t)
	n.write(n.conf("00-multus.conflist"), `{"cniVersion":"1.0.0","name":"m","plugins":[{"type":"multus","delegates":[`+listNamed("a")+`]}]}`)
	n.sync(n.installerOn(containerd1), FormInline)
	n.wantLoaded(n.listIn(primaryFile), byBlock)
}

func TestANetworkOutOfReachIsNotTakenForANamesake(t *testing.T) {
	n := newNode(t, "openshift-multus")
	n.write(n.conf("10-ovn-kubernetes.conf"), aSingle)
	before := n.snapshot()
	wantRemedy(t, n.installerOn(containerd2).Sync().Err, "platform=openshift")
	n.unchangedSince(before)
}
