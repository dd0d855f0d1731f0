package install

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestEveryRealShapeInstallsAndUninstalls(t *testing.T) {
	refused := map[string][]string{
		"damaged-empty":        {"10-flannel.conflist", "it is empty"},
		"damaged-half-written": {"10-calico.conflist", "cannot be loaded"},
		"openshift-multus":     {"00-multus.conf", "chained=false, provider=multus"},
	}
	shapes, err := os.ReadDir("testdata/net.d")
	if err != nil {
		t.Fatal(err)
	}
	for _, shape := range shapes {
		if shape.Name() == "damaged-duplicate-istio" || shape.Name() == "multus-thick" {
			continue // TestIstiosEntriesCollapseToOne and TestThickMultus
		}
		t.Run(shape.Name(), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, shape.Name())
			files, _ := filepath.Glob(n.conf("*.conf*"))
			for _, path := range files {
				n.must(os.Chmod(path, 0o464))
				if os.Geteuid() == 0 {
					n.must(os.Chown(path, 1234, 5678))
				}
			}
			before, network := n.snapshot(), n.loaded()
			if reason, ok := refused[shape.Name()]; ok {
				wantError(t, n.installer().Sync().Err, reason...)
				n.unchangedSince(before)
			} else {
				n.install()
				if got, want := n.loaded(), network+" istio-cni"; got != want {
					t.Errorf("the runtime loads %q, want %q", got, want)
				}
				changed := 0
				for name, now := range n.snapshot() {
					if was, existed := before[name]; now != was {
						changed++
						if attributes := strings.Index(was, "{"); existed && now[:attributes] != was[:attributes] {
							t.Errorf("%s went from %q to %q", name, was[:attributes], now[:attributes])
						}
					}
				}
				if changed != 1 {
					t.Errorf("%d files changed, want 1", changed)
				}
				if again := n.installer().Sync(); again.Wrote || again.Err != nil {
					t.Errorf("a restarted agent had work to do: %+v", again)
				}
			}
			n.uninstall()
			n.unchangedSince(before)

			n.Chained = false
			n.install()
			if got := n.loaded(); got != network || networkIn(DefaultStandaloneName, read(n.conf(DefaultStandaloneName))) != "istio-cni 0.3.1: istio-cni" {
				t.Errorf("standalone: the runtime loads %q, want %q beside our file: %v", got, network, n.snapshot())
			}
			n.uninstall()
			n.unchangedSince(before)
		})
	}
}

func TestIstiosEntriesCollapseToOne(t *testing.T) {
	n := newNode(t, "damaged-duplicate-istio")
	n.install()
	n.loads("azure 0.3.0: azure-vnet portmap istio-cni")
	if text := read(n.conf("10-azure.conflist")); strings.Contains(text, "ZZZ") {
		t.Errorf("an old entry is left:\n%s", text)
	}
	n.uninstall()
	n.loads("azure 0.3.0: azure-vnet portmap")
}

func TestALinkStaysALink(t *testing.T) {
	for name, link := range map[string]string{"relative": "real/list", "absolute on the node": "/etc/cni/net.d/real/list"} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "")
			n.must(os.Mkdir(n.conf("real"), 0o755))
			n.write(n.conf("real/list"), listNamed("one"))
			n.must(os.Symlink(link, n.conf("10-a.conflist")))
			before := n.snapshot()
			target := func() string { return networkIn("10-a.conflist", read(n.conf("real/list"))) }
			n.install()
			if got, _ := os.Readlink(n.conf("10-a.conflist")); got != link || target() != "one 1.0.0: ptp istio-cni" {
				t.Errorf("want the plugin in the link's target: %v", n.snapshot())
			}
			n.uninstall()
			n.unchangedSince(before)

			problem := n.run()
			n.eventually("ready", func() bool { return problem() == "" })
			n.write(n.conf("real/list"), listNamed("two"))
			n.eventually("the rewritten target has the plugin", func() bool { return target() == "two 1.0.0: ptp istio-cni" })
		})
	}
}

func TestWhatCannotBeReadIsLeftAlone(t *testing.T) {
	for reason, makeIt := range map[string]func(path string) error{
		"out of this container's reach": func(path string) error { return os.Symlink("/nowhere/list", path) },
		"loop of links":                 func(path string) error { return os.Symlink(filepath.Base(path), path) },
		"not a regular file":            func(path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		n := newNode(t, "flannel")
		n.must(makeIt(n.conf("00-a.conflist")))
		before := n.snapshot()
		wantError(t, n.installerOn(containerd1).Sync().Err, "/etc/cni/net.d/00-a.conflist", reason)
		n.unchangedSince(before)
	}
}

func TestNamedFile(t *testing.T) {
	n := newNode(t, "calico")
	n.write(n.conf("00-first.conflist"), listNamed("first"))
	n.ConfName = "20-missing.conflist"
	missing := n.installer().Sync().Err
	wantError(t, missing, "waiting", "20-missing.conflist")
	wantRemedy(t, missing, "correct or clear cniConfFileName")

	n.ConfName = "10-calico.conf"
	in := n.installer()
	n.must(in.Sync().Err)
	if !strings.HasSuffix(networkIn("10-calico.conflist", read(n.conf("10-calico.conflist"))), " istio-cni") || !strings.Contains(in.entry.lastWarning, "the runtime uses 00-first.conflist") {
		t.Errorf("want the plugin in the file of the same stem, and a warning; lastWarning %q", in.entry.lastWarning)
	}
}

func TestStandaloneNeverOverwritesAnothersFile(t *testing.T) {
	n := newNode(t, "flannel")
	n.Chained, n.ConfName = false, "10-flannel.conflist"
	before := n.snapshot()
	taken := n.installer().Sync().Err
	wantError(t, taken, "10-flannel.conflist", "not ours")
	wantRemedy(t, taken, "set chained=true")
	n.unchangedSince(before)

	network := n.loaded()
	n.Chained = true
	n.install()
	n.loads(network + " istio-cni")
}

func TestStandaloneNeedsNoPrimaryCNIAndFixesItsFile(t *testing.T) {
	n := newNode(t, "")
	n.Chained, n.ConfName, n.ConfMode = false, "istio-cni.conf", 0o640
	n.install()
	n.loads("istio-cni 0.3.1: istio-cni")
	good := n.snapshot()
	if !strings.HasPrefix(good["/istio-cni.conf"], "-rw-r-----") {
		t.Errorf("want mode 0640: %v", good)
	}
	n.write(n.conf("istio-cni.conf"), "{")
	n.install()
	n.unchangedSince(good)
}

func TestGoingStandaloneTakesTheChainedEntryOut(t *testing.T) {
	n := newNode(t, "")
	n.write(n.conf("10-a.conflist"), listNamed("a"))
	n.install()
	n.Chained = false
	n.install()
	n.loads("a 1.0.0: ptp")
}

func TestUninstall(t *testing.T) {
	n := newNode(t, "single-conf")
	n.install()
	n.write(n.conf("05-a.conflist"), listNamed("a"))
	n.install()
	n.write(n.conf("01-b.conflist"), listNamed("b"))
	n.install()
	n.write(n.Entry.RunDir+"/istio-cni.log", "a line")
	n.uninstall()
	for name, text := range n.snapshot() {
		if strings.Contains(name+text, "istio-cni") {
			t.Errorf("%s still names the plugin", name)
		}
	}
	if read(n.KubeconfigPath()) != "" || read(n.BinDir+"/istio-cni") == "" {
		t.Error("want the kubeconfig gone and the binary kept")
	}
	n.must(Uninstall(n.Config, true, func(string) {}))
	for _, dir := range []string{n.BinDir, n.Entry.RunDir} {
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("purge left %v", left)
		}
	}
}

func TestUninstallKeepsWhatADamagedFileMayNeed(t *testing.T) {
	n := newNode(t, "flannel")
	n.install()
	path := n.conf("10-flannel.conflist")
	n.write(path, read(path)+"}")
	err := Uninstall(n.Config, true, func(string) {})
	wantError(t, err, "10-flannel.conflist")
	wantRemedy(t, err, "or remove it, then run install-cni uninstall")
	if read(n.BinDir+"/istio-cni") == "" {
		t.Error("the binary went while a file still names it")
	}

	n.must(os.Remove(path))
	n.must(Uninstall(n.Config, true, func(string) {}))
	if read(n.BinDir+"/istio-cni") != "" {
		t.Error("the binary is still there after the remedy was followed")
	}
}
