package install

import (
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
)

const (
	primaryFile = "10-a.conflist"
	dropInFile  = "a/" + conflist.DropInName
	byDropIn    = "a 1.0.0: ptp istio-cni-dropin"
	byBlock     = "a 1.0.0: ptp istio-cni"
	byBoth      = "a 1.0.0: ptp istio-cni istio-cni-dropin"
)

// newListNode has one list, of the network a.
func newListNode(t *testing.T) *node {
	n := newNode(t, "")
	n.write(n.conf(primaryFile), listNamed("a"))
	return n
}

func (n *node) writeListOfOnlyDropIns() {
	n.write(n.BinDir+"/ptp", "")
	n.write(n.conf(primaryFile), `{"cniVersion":"1.0.0","name":"a"}`)
	n.must(os.Mkdir(n.conf("a"), 0o755))
	n.write(n.conf("a/10-ptp.conf"), `{"type":"ptp"}`)
}

func TestEveryRealListGetsADropInAndIsNotEdited(t *testing.T) {
	shapes, err := os.ReadDir("testdata/net.d")
	if err != nil {
		t.Fatal(err)
	}
	for _, shape := range shapes {
		n := newNode(t, shape.Name())
		dir, err := n.ReadDir()
		n.must(err)
		if dir.Files[0].Kind != conflist.List || len(dir.Files[0].Entries) > 0 {
			continue
		}
		before, network := n.snapshot(), n.loaded()
		n.sync(n.installerOn(containerd2), FormDropIn)
		n.wantLoaded(n.loadedWithDropIns(), network+" istio-cni-dropin")
		now := n.snapshot()
		for name, was := range before {
			if now[name] != was {
				t.Errorf("%s: %s was changed", shape.Name(), name)
			}
		}
		if read(n.BinDir+"/istio-cni-dropin") != "the plugin" {
			t.Errorf("%s: the drop-in's program is missing", shape.Name())
		}
		if again := n.installerOn(containerd2).Sync(); again.Wrote || again.Err != nil {
			t.Errorf("%s: a restarted agent had work to do: %+v", shape.Name(), again)
		}
		n.uninstall()
		n.unchangedSince(before)
	}
}

func TestTheFormFollowsWhatIsKnown(t *testing.T) {
	open := func(runtime Runtime) Surroundings { return Surroundings{Runtime: runtime, Watch: WatchOpen} }
	for _, tc := range []struct {
		known Surroundings
		form  Form
		want  string
	}{
		{containerd1, FormInline, byBlock},
		{open("containerd://1.6.20~ds1"), FormInline, byBlock},
		{open("containerd://2.0.5"), FormInline, byBoth},
		{open("containerd://2.1.4-k3s1"), FormDropIn, byDropIn},
		{open("containerd://2.3.4+unknown"), FormDropIn, byDropIn},
		{open("containerd://v10.0.0"), FormDropIn, byDropIn},
		{oldCRIO, FormInline, byBlock},
		{open("cri-o://1.33.4-2.rhaos4.20.git1234.el9"), FormInline, byBoth},
		{open("cri-o://1.35.0"), FormDropIn, byDropIn},
		{open("docker://28.2.2"), FormInline, byBoth},
		{open(""), FormInline, byBoth},
		{Surroundings{Runtime: "docker://28.2.2", Watch: WatchOpen, DropInCalled: true}, FormDropIn, byDropIn},
		{Surroundings{Runtime: containerd2.Runtime, Watch: WatchRefused}, FormInline, byBlock},
		{Surroundings{Runtime: containerd2.Runtime, Watch: WatchPending}, FormInline, byBlock},
	} {
		t.Run(string(tc.known.Runtime), func(t *testing.T) {
			n := newListNode(t)
			n.sync(n.installerOn(tc.known), tc.form)
			n.wantLoaded(n.loadedWithDropIns(), tc.want)
		})
	}
}

func TestWhatWasLearntOutlastsARebootButNotTheRuntime(t *testing.T) {
	n := newListNode(t)
	before := n.snapshot()
	in := n.installerOn(Surroundings{Runtime: "cri-o://1.34.0", Watch: WatchOpen})
	n.sync(in, FormInline)
	in.SetSurroundings(Surroundings{Runtime: "cri-o://1.34.0", Watch: WatchOpen, DropInCalled: true})
	n.sync(in, FormDropIn)
	n.wantLoaded(read(n.conf(primaryFile)), listNamed("a"))

	// After a reboot, first with no API server and then with one.
	in = n.installer()
	n.sync(in, FormDropIn)
	in.SetSurroundings(Surroundings{Runtime: "cri-o://1.34.0", Watch: WatchOpen})
	n.sync(in, FormDropIn)
	n.wantLoaded(n.loadedWithDropIns(), byDropIn)

	in.SetSurroundings(Surroundings{Runtime: "docker://28.2.2", Watch: WatchOpen})
	n.sync(in, FormInline)
	n.sync(n.installer(), FormInline)
	n.wantLoaded(n.loaded(), byBlock)
	n.uninstall()
	n.unchangedSince(before)
}

func TestADropInGoesOnlyOnceTheBlockHasLasted(t *testing.T) {
	n := newListNode(t)
	n.sync(n.installerOn(containerd2), FormDropIn)
	synctest.Test(t, func(*testing.T) {
		in := n.installerOn(Surroundings{Runtime: containerd2.Runtime, Watch: WatchRefused})
		n.sync(in, FormInline)
		n.wantLoaded(n.loadedWithDropIns(), byBoth)
		time.Sleep(in.nextSync)
		n.sync(in, FormInline)
		n.wantLoaded(n.loadedWithDropIns(), byBlock)
	})
}

func TestWithoutTheWatchADropInIsTheLastResort(t *testing.T) {
	n := newListNode(t)
	refused := Surroundings{Runtime: containerd2.Runtime, Watch: WatchRefused}
	for _, restarted := range []bool{false, true} {
		in := n.installerOn(refused)
		for range revertLimit + 2 {
			in.Sync()
			n.write(n.conf(primaryFile), listNamed("a"))
			if restarted {
				n.wantLoaded(n.loadedWithDropIns(), byDropIn)
			}
		}
		n.sync(in, FormDropIn)
		n.wantLoaded(n.loadedWithDropIns(), byDropIn)
	}
}

func TestAListOfOnlyDropIns(t *testing.T) {
	n := newNode(t, "")
	n.write(n.conf(primaryFile), `{"cniVersion":"1.0.0","name":"a"}`)
	wantError(t, n.installer().Sync().Err, primaryFile, "has no drop-ins")

	n.writeListOfOnlyDropIns()
	before := n.snapshot()
	n.sync(n.installerOn(Surroundings{Watch: WatchRefused}), FormDropIn)
	n.wantLoaded(n.loadedWithDropIns(), byDropIn)
	n.uninstall()
	n.unchangedSince(before)
}

func TestOurDropInDoesNotMakeANetworkOfAnEmptyList(t *testing.T) {
	n := newNode(t, "")
	n.writeListOfOnlyDropIns()
	n.write(n.conf("20-b.conflist"), listNamed("b"))
	in := n.installerOn(newCRIO)
	n.sync(in, FormDropIn)
	n.must(os.Remove(n.conf("a/10-ptp.conf")))
	n.sync(in, FormDropIn)
	n.wantLoaded(n.listIn(primaryFile), "no plugin configs found")
	n.wantLoaded(n.listIn("20-b.conflist"), "b 1.0.0: ptp istio-cni-dropin")
}

func TestListsThatCannotTakeADropInAreSpliced(t *testing.T) {
	for name, prepare := range map[string]func(*node){
		"only inlined plugins": func(n *node) {
			n.write(n.conf(primaryFile), `{"name":"a","loadOnlyInlinedPlugins":true,"plugins":[{"type":"ptp"}]}`)
		},
		"a name that is a path": func(n *node) { n.write(n.conf(primaryFile), listNamed("../bin")) },
		"a file in the way":     func(n *node) { n.write(n.conf("a"), "theirs") },
		"a link in the way":     func(n *node) { n.must(os.Symlink(".", n.conf("a"))) },
		"no room for a program": func(n *node) { n.must(os.Mkdir(n.BinDir+"/istio-cni-dropin", 0o755)) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newListNode(t)
			prepare(n)
			before, network := n.snapshot(), n.loaded()
			if got := n.installerOn(containerd2).Sync(); got.Placement.Form != FormInline || len(n.snapshot()) != len(before) {
				t.Errorf("got %+v, want only a splice: %v", got, n.snapshot())
			}
			n.wantLoaded(n.loaded(), network+" istio-cni")
			n.uninstall()
			n.unchangedSince(before)
		})
	}
}

func TestOnlyAFolderThatWeMadeAndThatIsEmptyIsRemoved(t *testing.T) {
	n := newListNode(t)
	n.must(os.Mkdir(n.conf("a"), 0o700))
	before := n.snapshot()
	n.sync(n.installerOn(containerd2), FormDropIn)
	n.uninstall()
	n.unchangedSince(before)

	n = newListNode(t)
	before = n.snapshot()
	n.sync(n.installerOn(containerd2), FormDropIn)
	n.must(os.Rename(n.conf(dropInFile), n.conf(dropInFile)+".tmp.1.istio-cni")) // as a killed agent leaves it
	n.uninstall()
	n.unchangedSince(before)

	n.sync(n.installerOn(containerd2), FormDropIn)
	n.write(n.conf("a/50-theirs.conf"), `{"type":"portmap"}`)
	n.uninstall()
	n.wantLoaded(n.loadedWithDropIns(), "a 1.0.0: ptp portmap")
}

func TestADropInIsKeptRightAndWaitsForItsNetwork(t *testing.T) {
	t.Parallel()
	n := newListNode(t)
	problem := n.runOn(containerd2)
	captured := func() bool { return n.loadedWithDropIns() == byDropIn && n.canRun("istio-cni-dropin") }
	n.eventually("there is a drop-in", captured)
	for what, damage := range map[string]func() error{
		"a deleted drop-in": func() error { return os.Remove(n.conf(dropInFile)) },
		"a damaged drop-in": func() error { return os.WriteFile(n.conf(dropInFile), []byte("{"), 0o600) },
		"a deleted folder":  func() error { return os.Rename(n.conf("a"), t.TempDir()+"/a") },
		"a deleted program": func() error { return os.Remove(n.BinDir + "/istio-cni-dropin") },
	} {
		n.must(damage())
		n.eventually(what+" is put right", captured)
	}
	n.must(os.Remove(n.conf(primaryFile)))
	n.eventually("it waits", func() bool { return strings.Contains(problem(), "waiting") })
	if read(n.conf(dropInFile)) == "" {
		t.Error("the drop-in went with its network's file")
	}
}

func TestAnOwnerThatKeepsItsOwnBlockIsNotFought(t *testing.T) {
	n := newListNode(t)
	const theirs = `{"cniVersion":"1.0.0","name":"a","plugins":[{"type":"ptp"},{"type":"istio-cni"}]}`
	in := n.installerOn(containerd2)
	for range maxWithdrawals + 1 {
		n.write(n.conf(primaryFile), theirs)
		n.sync(in, FormDropIn)
	}
	n.wantLoaded(read(n.conf(primaryFile)), theirs)
}

// containerd reloads on any event in the top directory but a creation or a change of mode, and CRI-O on a creation.
func TestChangesBelowTheTopWakeTheRuntime(t *testing.T) {
	for name, tc := range map[string]struct {
		known   Surroundings
		prepare func(*node)
		want    string
	}{
		"a drop-in": {containerd2, func(n *node) { n.write(n.conf(primaryFile), listNamed("a")) }, byDropIn},
		"a link": {containerd1, func(n *node) {
			n.write(n.conf("a/list"), listNamed("a"))
			n.must(os.Symlink("a/list", n.conf(primaryFile)))
		}, byBlock},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "")
			n.must(os.Mkdir(n.conf("a"), 0o755))
			tc.prepare(n)
			runtime, err := fsnotify.NewWatcher()
			n.must(err)
			defer runtime.Close()
			n.must(runtime.Add(n.ConfDir))
			wantReload := func(want string) {
				t.Helper()
				for _, op := range []fsnotify.Op{fsnotify.Create, fsnotify.Remove} {
					select {
					case event := <-runtime.Events:
						if !event.Has(op) {
							t.Fatalf("got %v, want %v", event, op)
						}
					case <-time.After(time.Minute):
						t.Fatal("the runtime was not woken")
					}
				}
				n.wantLoaded(n.loadedWithDropIns(), want)
			}
			n.must(n.installerOn(tc.known).Sync().Err)
			wantReload(tc.want)
			n.uninstall()
			wantReload("a 1.0.0: ptp")
		})
	}
}
