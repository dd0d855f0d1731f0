package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/clientcmd"
)

func TestFileEventsAloneFixTheNode(t *testing.T) {
	t.Parallel()
	n := newNode(t, "")
	problem := n.run()
	n.eventually("it waits for a primary CNI", func() bool { return strings.Contains(problem(), "waiting for the primary CNI") })
	path, binary := n.conf("10-a.conflist"), n.BinDir+"/istio-cni"
	n.write(path, listNamed("a"))
	n.loads("a 1.0.0: ptp istio-cni")

	for what, tc := range map[string]struct {
		path   string
		damage func(path string) error
	}{
		"a deleted binary":          {binary, os.Remove},
		"a binary of the same size": {binary, func(p string) error { return os.WriteFile(p, []byte("THE PLUGIN"), 0o755) }},
		"a binary that cannot run":  {binary, func(p string) error { return os.Chmod(p, 0o644) }},
		"a deleted kubeconfig":      {n.KubeconfigPath(), os.Remove},
		"an open kubeconfig":        {n.KubeconfigPath(), func(p string) error { return os.Chmod(p, 0o644) }},
		"an edited block": {path, func(p string) error {
			return os.WriteFile(p, []byte(strings.Replace(read(p), `"info"`, `7`, 1)), 0o644)
		}},
	} {
		good, err := readFileState(tc.path)
		n.must(errors.Join(err, tc.damage(tc.path)))
		n.eventually(what+" is put right", func() bool { now, _ := readFileState(tc.path); return now == good })
	}

	// The kubelet rotates a token by switching a link to a new folder.
	account := filepath.Dir(n.TokenFile)
	n.must(os.Mkdir(account+"/..2", 0o755))
	n.write(account+"/..2/token", "second-token")
	n.must(errors.Join(os.Symlink("..2/token", account+"/..new"), os.Rename(account+"/..new", n.TokenFile)))
	n.eventually("the new token arrives", func() bool { return strings.Contains(read(n.KubeconfigPath()), `"second-token"`) })

	n.write(n.conf("05-b.conflist"), listNamed("b"))
	n.loads("b 1.0.0: ptp istio-cni")
	if got := networkIn(path, read(path)); got != "a 1.0.0: ptp istio-cni" {
		t.Errorf("the file that stopped being first now holds %q, want it to keep the plugin", got)
	}
	n.write(n.conf("01-c.conflist"), "{")
	n.eventually("it says that the first file is damaged", func() bool { return strings.Contains(problem(), "01-c.conflist") })
	n.must(os.Remove(n.conf("01-c.conflist")))
	n.eventually("it is ready again", func() bool { return problem() == "" })
}

func TestThePollFixesTheNodeWithoutInotify(t *testing.T) {
	newNotifier = func() (*fsnotify.Watcher, error) { return nil, unix.EMFILE }
	t.Cleanup(func() { newNotifier = fsnotify.NewWatcher })
	n := newNode(t, "")
	n.Poll = 20 * time.Millisecond
	problem := n.run()
	n.eventually("it waits for a primary CNI", func() bool { return strings.Contains(problem(), "waiting") })
	n.write(n.conf("10-a.conflist"), listNamed("a"))
	n.loads("a 1.0.0: ptp istio-cni")
}

func TestASiblingFollowsItsSingle(t *testing.T) {
	t.Parallel()
	n := newNode(t, "")
	single := func(name string) string { return fmt.Sprintf(`{"cniVersion":"0.4.0","name":%q,"type":"bridge"}`, name) }
	n.write(n.conf("10-a.conf"), single("one"))
	problem := n.run()
	n.loads("one 0.4.0: bridge istio-cni")

	n.write(n.conf("10-a.conf"), "{")
	n.eventually("it is not ready", func() bool { return problem() != "" })
	n.loads("one 0.4.0: bridge istio-cni")
	n.write(n.conf("10-a.conf"), single("two"))
	n.loads("two 0.4.0: bridge istio-cni")

	// This name sorts between the sibling and its single.
	n.write(n.conf("10-a-z.conflist"), listNamed("between"))
	n.loads("between 1.0.0: ptp istio-cni")
	n.must(os.Remove(n.conf("10-a-z.conflist")))
	n.loads("two 0.4.0: bridge istio-cni")

	n.must(os.Remove(n.conf("10-a.conf")))
	n.loads("nothing")
}

func TestKubeconfig(t *testing.T) {
	n := newNode(t, "flannel")
	for _, n.SkipTLSVerify = range []bool{false, true} {
		n.install()
		got, err := clientcmd.BuildConfigFromFlags("", n.KubeconfigPath())
		if err != nil || got.Host != n.Server || got.BearerToken != "first-token" || got.Insecure != n.SkipTLSVerify || (string(got.CAData) == "the CA") == n.SkipTLSVerify {
			t.Errorf("skip verify %v: got %+v, %v", n.SkipTLSVerify, got, err)
		}
	}
}

func TestThePluginIsNotChainedUntilItsBinaryAndKubeconfigAreThere(t *testing.T) {
	for stage, missing := range map[Stage]func(*node) string{
		StageBinaries:   func(n *node) string { return n.SourceDir + "/istio-cni" },
		StageKubeconfig: func(n *node) string { return n.TokenFile },
	} {
		n := newNode(t, "flannel")
		before := n.snapshot()
		n.must(os.Remove(missing(n)))
		if got := n.installer().Sync(); got.Err == nil || got.Stage != stage {
			t.Errorf("got %+v, want a failure at stage %d", got, stage)
		}
		n.unchangedSince(before)
	}
}

func TestOnlyOurTempFilesAreRemoved(t *testing.T) {
	n := newNode(t, "damaged-empty")
	before := n.snapshot()
	n.write(n.conf("10-flannel.conflist.tmp.42.istio-cni"), "")
	n.write(n.BinDir+"/istio-cni.tmp.42", "")
	removeTempFiles(n.Config)
	n.unchangedSince(before)
	if left, _ := os.ReadDir(n.BinDir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestItBacksOffFromAnOwnerThatReverts(t *testing.T) {
	t.Parallel()
	n := newNode(t, "cilium")
	path := n.conf("05-cilium.conflist")
	original, network := read(path), n.loaded()
	problem := n.run()
	n.eventually("it names Cilium's setting", func() bool {
		if read(path) != original {
			n.write(path, original)
		}
		return strings.Contains(problem(), "cni.exclusive=false")
	})
	n.eventually("it is ready once the owner stops", func() bool { return problem() == "" })
	n.loads(network + " istio-cni")
}

func TestWritesSlowDownWhileEachIsReverted(t *testing.T) {
	n := newNode(t, "cilium")
	path := n.conf("05-cilium.conflist")
	original := read(path)
	// The files are real, but the clock moves only when the installer or the test sleeps.
	synctest.Test(t, func(t *testing.T) {
		in := n.installerOn(containerd1)
		var pauses []time.Duration
		for range revertLimit + 8 {
			var pause time.Duration
			if status := in.Sync(); !status.Wrote {
				wantRemedy(t, status.Err, "cni.exclusive=false")
				pause = in.nextSync
				time.Sleep(pause - time.Millisecond)
				if in.Sync().Wrote {
					t.Fatalf("it wrote before its pause of %v was over", pause)
				}
				time.Sleep(time.Millisecond)
				in.Sync()
			}
			if read(path) == original {
				t.Fatalf("it did not write after a pause of %v", pause)
			}
			pauses = append(pauses, pause)
			n.write(path, original)
		}
		const s = time.Second
		want := append(make([]time.Duration, revertLimit), s/2, s, 2*s, 4*s, 8*s, 16*s, 30*s, 30*s)
		if !slices.Equal(pauses, want) {
			t.Errorf("the pauses before each write were %v, want %v", pauses, want)
		}
	})
}

func TestOnlyQuickRevertsToTheSameContentCauseABackoff(t *testing.T) {
	var b revertBackoff
	now := time.Unix(1e9, 0)
	revertAfter := func(delay time.Duration) time.Duration {
		b.recordWrite(now)
		now = now.Add(delay)
		return b.recordMissing(now, []byte("the same configuration"))
	}
	for range 3 * revertLimit {
		if revertAfter(retryWindow) > 0 {
			t.Fatal("an owner that rewrites its file only now and then caused a pause")
		}
	}
	var pause time.Duration
	for range 100 {
		pause = revertAfter(0)
	}
	if pause != longestPause {
		t.Errorf("got a pause of %v, want %v", pause, longestPause)
	}
	if b.recordMissing(now, []byte("a new configuration")) > 0 {
		t.Error("a new configuration had to wait for the plugin's block")
	}
}

func TestOneWriterAtATime(t *testing.T) {
	t.Parallel()
	n := newNode(t, "flannel")
	first, err := Lock(t.Context(), n.Entry.RunDir, func() {})
	n.must(err)
	ctx, giveUp := context.WithCancel(t.Context())
	if _, err := Lock(ctx, n.Entry.RunDir, giveUp); !errors.Is(err, context.Canceled) {
		t.Fatalf("a second lock: %v", err)
	}

	var ready atomic.Bool
	ended := make(chan error, 1)
	go func() {
		ended <- n.installer().Run(t.Context(), func(s Status) { ready.Store(s.Err == nil) })
		first.Close()
	}()
	n.eventually("ready", ready.Load)
	second, err := LockForUninstall(t.Context(), n.Config)
	n.must(err)
	defer second.Close()
	if err := <-ended; !errors.Is(err, ErrUninstallRequested) {
		t.Errorf("the running agent ended with %v", err)
	}
}
