package install

import (
	"os"
	"strings"
	"testing"
)

const lacksProgram = `{"cniVersion":"1.0.0","name":"first","plugins":[{"type":"gone"}]}`

func TestTheFileThatEachRuntimeUsesIsJoined(t *testing.T) {
	const (
		halfWritten = `{"cniVersion":"1.0.0","na`
		nameless    = `{"plugins":[{"type":"ptp"}]}`
	)
	for _, tc := range []struct {
		name, first               string
		known                     Surroundings
		joinsFirst, second, ready bool
	}{
		{"a good first file", listNamed("first"), oldCRIO, true, false, true},
		{"missing programs on CRI-O", lacksProgram, oldCRIO, true, true, true},
		{"missing programs on containerd", lacksProgram, containerd1, true, false, true},
		{"missing programs on an unknown runtime", lacksProgram, Surroundings{}, true, true, true},
		{"half written on CRI-O", halfWritten, oldCRIO, false, true, true},
		{"half written on cri-dockerd", halfWritten, Surroundings{Runtime: "docker://28.2.2"}, false, true, true},
		{"half written on containerd", halfWritten, containerd1, false, false, false},
		{"half written on an unknown runtime", halfWritten, Surroundings{}, false, true, false},
		{"whole but wrong on containerd", nameless, containerd1, false, false, false},
		{"whole but wrong on an unknown runtime", nameless, Surroundings{}, false, true, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			n := newListNode(t)
			n.write(n.BinDir+"/ptp", "")
			n.write(n.conf("05-first.conflist"), tc.first)
			n.write(n.conf("20-last.conflist"), listNamed("last"))
			before := n.snapshot()
			err := n.installerOn(tc.known).Sync().Err
			joined := func(name string) bool { return strings.Contains(read(n.conf(name)), "istio-cni") }
			if joined("05-first.conflist") != tc.joinsFirst || joined(primaryFile) != tc.second || joined("20-last.conflist") || (err == nil) != tc.ready {
				t.Errorf("got error %v and %v", err, n.snapshot())
			}
			n.uninstall()
			n.unchangedSince(before)
		})
	}
}

func TestTheNextFileIsJoinedWheneverCRIOMayPassOverTheFirst(t *testing.T) {
	othersDropIn := func(text string) func(*node) {
		return func(n *node) {
			n.writeListOfOnlyDropIns()
			n.write(n.conf(primaryFile), listNamed("a"))
			n.write(n.conf("a/50-x.conf"), text)
		}
	}
	for name, tc := range map[string]struct {
		known   Surroundings
		prepare func(*node)
	}{
		"the programs are in another directory": {oldCRIO, func(n *node) { n.write(n.conf(primaryFile), lacksProgram) }},
		"a drop-in lacks its program":           {newCRIO, othersDropIn(`{"type":"gone"}`)},
		"a drop-in is damaged":                  {newCRIO, othersDropIn(`{`)},
		"it reads no drop-ins":                  {oldCRIO, (*node).writeListOfOnlyDropIns},
	} {
		n := newNode(t, "")
		tc.prepare(n)
		n.write(n.conf("20-b.conflist"), listNamed("b"))
		n.must(n.installerOn(tc.known).Sync().Err)
		if got := n.listIn("20-b.conflist"); !strings.Contains(got, " istio-cni") {
			t.Errorf("%s: the next network is %q", name, got)
		}
	}
}

func TestAListInAFileNamedConfIsPassedOver(t *testing.T) {
	n := newNode(t, "../net.d-cri-o/list-named-conf")
	in := n.installer()
	n.sync(in, FormInline)
	n.wantLoaded(networkIn("a.conflist", read(n.conf("10-pods.conflist"))), "pods 1.0.0: ptp istio-cni")
	if !strings.Contains(in.entry.lastWarning, "10-crio-bridge.conf cannot be loaded") {
		t.Errorf("got the warning %q", in.entry.lastWarning)
	}
}

func TestTwoSinglePluginsEachKeepTheirCopy(t *testing.T) {
	n := newNode(t, "")
	n.write(n.BinDir+"/bridge", "")
	n.write(n.conf("05-gone.conf"), `{"name":"gone","type":"gone"}`)
	n.write(n.conf(singleFile), aSingle)
	in := n.installerOn(oldCRIO)
	n.sync(in, FormCopy)
	if again := in.Sync(); again.Wrote || read(n.conf("05-gone-istio-cni.conflist")) == "" || read(n.conf("10-a-istio-cni.conflist")) == "" {
		t.Errorf("got %+v and %v", again, n.snapshot())
	}
}

func TestRenamingLeavesTheRuntimeOneNetwork(t *testing.T) {
	t.Parallel()
	n := newNode(t, "")
	n.RenameSingle = true
	n.write(n.conf(singleFile), aSingle)
	before := n.snapshot()
	in := n.installer()
	onlyOurCopy := func(want string) {
		t.Helper()
		n.sync(in, FormCopy)
		n.wantLoaded(n.loaded(), want)
		if again := in.Sync(); again.Wrote || read(n.conf(singleFile)) != "" {
			t.Fatalf("got %+v and %v", again, n.snapshot())
		}
	}
	onlyOurCopy("a 0.4.0: bridge istio-cni")
	n.uninstall()
	n.unchangedSince(before)

	onlyOurCopy("a 0.4.0: bridge istio-cni")
	newer := strings.Replace(aSingle, "bridge", "ptp", 1)
	n.write(n.conf(singleFile), newer)
	onlyOurCopy("a 0.4.0: ptp istio-cni")

	// The setting is turned off.
	n.RenameSingle = false
	n.sync(n.installer(), FormCopy)
	n.wantLoaded(read(n.conf(singleFile)), newer)

	// The owner writes its file while no agent runs.
	onlyOurCopy("a 0.4.0: ptp istio-cni")
	n.write(n.conf(singleFile), aSingle)
	n.uninstall()
	n.unchangedSince(before)
}

func TestPreflight(t *testing.T) {
	for want, fault := range map[string]func(*node){
		"":                            func(*node) {},
		"waiting for the primary CNI": func(n *node) { n.must(os.Remove(n.conf(primaryFile))) },
		"not where the runtime looks": func(n *node) { n.must(os.Remove(n.BinDir + "/ptp")) },
		"find the plugin to install":  func(n *node) { n.must(os.Remove(n.SourceDir + "/istio-cni")) },
		"read the service account":    func(n *node) { n.must(os.Remove(n.TokenFile)) },
	} {
		n := newListNode(t)
		n.write(n.BinDir+"/ptp", "")
		fault(n)
		before := n.snapshot()
		if err := n.Preflight(); want == "" {
			n.must(err)
		} else {
			wantError(t, err, want)
		}
		n.unchangedSince(before)
	}
}
