package install

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/google/go-cmp/cmp"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// node is a set of directories that stand for a node's and an image's.
type node struct {
	Config
	t *testing.T
}

// newNode starts from a folder of testdata/net.d, or from nothing. It never polls, so only file events wake it.
func newNode(t *testing.T, shape string) *node {
	root := t.TempDir()
	n := &node{t: t, Config: Config{
		SourceDir: root + "/image", BinDir: root + "/bin", ConfDir: root + "/net.d", HostBinDir: "/opt/cni/bin", HostConfDir: "/etc/cni/net.d",
		Chained: true, ConfMode: 0o600, Entry: netconf.New(), Poll: time.Hour,
		Server: "https://[2001:db8::1]:443", TokenFile: root + "/account/token", CAFile: root + "/account/ca.crt", KubeconfigMode: 0o600,
	}}
	n.Entry.RunDir = root + "/run"
	for _, dir := range []string{n.SourceDir, n.BinDir, n.ConfDir, n.Entry.RunDir, root + "/account"} {
		n.must(os.Mkdir(dir, 0o755))
	}
	n.must(os.WriteFile(n.SourceDir+"/istio-cni", []byte("the plugin"), 0o755))
	n.write(n.TokenFile, "first-token\n")
	n.write(n.CAFile, "the CA")
	if shape != "" {
		n.must(os.CopyFS(n.ConfDir, os.DirFS("testdata/net.d/"+shape)))
	}
	return n
}

func (n *node) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) conf(name string) string { return filepath.Join(n.ConfDir, name) }

func (n *node) write(path, text string) {
	n.t.Helper()
	n.must(os.WriteFile(path, []byte(text), 0o644))
}

func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func listNamed(name string) string {
	return fmt.Sprintf(`{"cniVersion":"1.0.0","name":%q,"plugins":[{"type":"ptp"}]}`, name)
}

func (n *node) installer() *Installer { return New(n.Config, slog.New(slog.DiscardHandler)) }

// The surroundings of an agent that follows its DaemonSet, on each kind of runtime.
var (
	containerd1 = Surroundings{Runtime: "containerd://1.7.27", Watch: WatchOpen}
	containerd2 = Surroundings{Runtime: "containerd://2.1.4", Watch: WatchOpen}
	newCRIO     = Surroundings{Runtime: "cri-o://1.35.0", Watch: WatchOpen}
	oldCRIO     = Surroundings{Runtime: "cri-o://1.32.5", Watch: WatchOpen}
)

func (n *node) installerOn(s Surroundings) *Installer {
	in := n.installer()
	in.SetSurroundings(s)
	return in
}

// sync runs one Sync, which must leave the plugin in the given form.
func (n *node) sync(in *Installer, want Form) {
	n.t.Helper()
	if status := in.Sync(); status.Err != nil || status.Placement.Form != want {
		n.t.Fatalf("got %+v, want the form %s\n%v", status, want, n.snapshot())
	}
}

func (n *node) install() {
	n.t.Helper()
	n.must(n.installer().Sync().Err)
}

func (n *node) uninstall() {
	n.t.Helper()
	n.must(Uninstall(n.Config, false, func(string) {}))
}

// run runs an Installer until the test ends. It returns a function that gives the latest Sync's error, or "".
func (n *node) run() (problem func() string) { return n.runOn(Surroundings{}) }

func (n *node) runOn(s Surroundings) (problem func() string) {
	var latest atomic.Pointer[Status]
	latest.Store(&Status{Err: context.Canceled})
	done := make(chan error)
	go func() { done <- n.installerOn(s).Run(n.t.Context(), func(s Status) { latest.Store(&s) }) }()
	n.t.Cleanup(func() { n.must(<-done) })
	return func() string {
		if err := latest.Load().Err; err != nil {
			return err.Error()
		}
		return ""
	}
}

func (n *node) eventually(what string, holds func() bool) {
	n.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.t.Fatalf("still not true: %s\n%v", what, n.snapshot())
		}
	}
}

// snapshot has the bytes, mode and owner of everything in the configuration directory.
func (n *node) snapshot() map[string]string {
	files := map[string]string{}
	n.must(filepath.WalkDir(n.ConfDir, func(path string, _ fs.DirEntry, err error) error {
		v, _ := readFileState(path)
		link, _ := os.Readlink(path)
		files[strings.TrimPrefix(path, n.ConfDir)] = fmt.Sprintf("%v %d:%d %s%s", v.mode, v.uid, v.gid, link, v.data)
		return err
	}))
	return files
}

func (n *node) unchangedSince(before map[string]string) {
	n.t.Helper()
	if diff := cmp.Diff(before, n.snapshot()); diff != "" {
		n.t.Errorf("the configuration directory changed:\n%s", diff)
	}
}

// loaded is the network that containerd would use: "name version: type type ...".
func (n *node) loaded() string {
	names, _ := libcni.ConfFiles(n.ConfDir, []string{".conf", ".conflist", ".json"})
	if len(names) == 0 {
		return "nothing"
	}
	return networkIn(names[0], read(names[0]))
}

// loadedWithDropIns is the same for containerd 2.1 and later.
func (n *node) loadedWithDropIns() string {
	names, _ := libcni.ConfFiles(n.ConfDir, []string{".conf", ".conflist", ".json"})
	if len(names) == 0 || filepath.Ext(names[0]) != ".conflist" {
		return n.loaded()
	}
	return describeList(libcni.NetworkConfFromFile(names[0]))
}

// listIn describes the network of one list, with its drop-ins.
func (n *node) listIn(name string) string {
	return describeList(libcni.NetworkConfFromFile(n.conf(name)))
}

func (n *node) wantLoaded(got, want string) {
	n.t.Helper()
	if got != want {
		n.t.Errorf("the runtime loads %q, want %q\n%v", got, want, n.snapshot())
	}
}

// networkIn describes the network that a runtime would load from a file of this name and text.
func networkIn(name, text string) string {
	if filepath.Ext(name) != ".conflist" {
		conf, err := libcni.NetworkPluginConfFromBytes([]byte(text))
		if err != nil {
			return err.Error()
		}
		return fmt.Sprintf("%s %s: %s", conf.Network.Name, conf.Network.CNIVersion, conf.Network.Type)
	}
	return describeList(libcni.NetworkConfFromBytes([]byte(text)))
}

func describeList(list *libcni.NetworkConfigList, err error) string {
	if err != nil {
		return err.Error()
	}
	summary := list.Name + " " + list.CNIVersion + ":"
	for _, plugin := range list.Plugins {
		summary += " " + plugin.Network.Type
	}
	return summary
}

func (n *node) loads(want string) {
	n.t.Helper()
	n.eventually("the runtime loads "+want, func() bool { return n.loaded() == want })
}

// wantRemedy checks that an error carries a remedy with the phrase, apart from its cause.
func wantRemedy(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one with the remedy %q", phrase)
	}
	if cause, advice := remedy.Split(err); !strings.Contains(advice, phrase) || strings.Contains(cause, phrase) {
		t.Errorf("got the cause %q and the remedy %q, want %q in the remedy alone", cause, advice, phrase)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}
