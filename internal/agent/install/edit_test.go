package install

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

var waysToWrite = map[string]func(path, text string) error{
	"in place": func(path, text string) error { return os.WriteFile(path, []byte(text), 0o644) },
	"by rename": func(path, text string) error {
		return errors.Join(os.WriteFile(path+".new", []byte(text), 0o644), os.Rename(path+".new", path))
	},
}

func TestTheOwnersLastWriteSurvives(t *testing.T) {
	for way, write := range waysToWrite {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "")
			n.run()
			random := rand.New(rand.NewPCG(1, 2))
			for i := range 200 {
				name := fmt.Sprint("net", i)
				n.must(write(n.conf("10-a.conflist"), listNamed(name)))
				// The pauses straddle the moment at which the installer answers a write.
				time.Sleep(time.Duration(random.Int64N(int64(2 * debounce))))
				if i%5 == 4 {
					n.loads(name + " 1.0.0: ptp istio-cni")
				}
			}
		})
	}
}

// swapAround reads a file, lets its owner act, and only then swaps our version in.
func swapAround(n *node, path string, owner func()) error {
	n.write(path, "old")
	old, err := readFileState(path)
	n.must(err)
	n.write(path+".ours", "old with the plugin")
	owner()
	return swapIn(path+".ours", path, old)
}

func TestAWriteBetweenOurReadAndOurRenameSurvives(t *testing.T) {
	n := newNode(t, "")
	path := n.conf("a")
	for way, write := range waysToWrite {
		if err := swapAround(n, path, func() { n.must(write(path, "new")) }); !errors.Is(err, errConcurrentWrite) || read(path) != "new" {
			t.Errorf("%s: got %q, %v", way, read(path), err)
		}
	}
	if err := swapAround(n, path, func() { n.must(os.Remove(path)) }); !errors.Is(err, errConcurrentWrite) || read(path) != "" {
		t.Errorf("a deleted file came back as %q, %v", read(path), err)
	}
}

func TestAWriteToTheFileThatWeDisplacedSurvives(t *testing.T) {
	n := newNode(t, "")
	path := n.conf("a")
	written := make(chan error, 1)
	err := swapAround(n, path, func() {
		open, err := os.OpenFile(path, os.O_WRONLY, 0)
		n.must(err)
		go func() {
			for read(path) == "old" {
				time.Sleep(time.Millisecond)
			}
			_, err := open.WriteString("new")
			written <- errors.Join(err, open.Close())
		}()
	})
	if err := errors.Join(<-written, err); !errors.Is(err, errConcurrentWrite) || read(path) != "new" {
		t.Errorf("got %q, %v", read(path), err)
	}
}

// useOwnThread gives the test a thread that dies with it, so that it can change the thread's mounts and capabilities.
func useOwnThread(t *testing.T) {
	testenv.Root(t)
	runtime.LockOSThread()
}

func TestTheOwnerIsKeptWithoutCapChown(t *testing.T) {
	useOwnThread(t)
	n := newNode(t, "calico")
	n.must(os.Chown(n.conf("10-calico.conflist"), 1234, 5678))
	before, network := n.snapshot(), n.loaded()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	caps := [2]unix.CapUserData{{Effective: 1 << unix.CAP_DAC_OVERRIDE, Permitted: 1 << unix.CAP_DAC_OVERRIDE}}
	n.must(unix.Capset(&header, &caps[0]))
	n.install()
	n.loads(network + " istio-cni")
	n.uninstall()
	n.unchangedSince(before)
}

func TestABadDiskLeavesTheOldFilesWhole(t *testing.T) {
	for fault, want := range map[string]struct{ cause, remedy string }{
		"full":      {"no space left on device", "free some space"},
		"read-only": {"read-only file system", "mount it writable"},
	} {
		for stage, fileOf := range map[Stage]func(*node) (dir, name string){
			StageBinaries:   func(n *node) (string, string) { return n.BinDir, "istio-cni" },
			StageKubeconfig: func(n *node) (string, string) { return n.Entry.RunDir, "istio-cni-kubeconfig" },
			StageEntry:      func(n *node) (string, string) { return n.ConfDir, "10-a.conflist" },
		} {
			t.Run(fmt.Sprint(fault, " at stage ", stage), func(t *testing.T) {
				useOwnThread(t)
				n := newNode(t, "")
				dir, name := fileOf(n)
				n.must(unix.Unshare(unix.CLONE_NEWNS))
				n.must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
				n.must(unix.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
				t.Cleanup(func() { n.must(unix.Unmount(dir, 0)) })
				old := listNamed("old")
				n.write(n.conf("10-a.conflist"), old)
				n.write(dir+"/"+name, old)
				if fault == "full" {
					if err := os.WriteFile(dir+"/filler", make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
						t.Fatalf("fill the disk: %v", err)
					}
				} else {
					n.must(unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
				}

				in := n.installer()
				status := in.Sync()
				wantError(t, status.Err, dir+"/"+name+":", want.cause, "nothing was changed")
				wantRemedy(t, status.Err, want.remedy)
				if status.Stage != stage || read(dir+"/"+name) != old {
					t.Errorf("got stage %d and %q, want the old file", status.Stage, read(dir+"/"+name))
				}
				// An old kubeconfig lets the plugin work, but the old binary here cannot run.
				if chained := read(n.conf("10-a.conflist")) != old; chained != (stage == StageKubeconfig) {
					t.Errorf("the plugin is chained: %v", chained)
				}
				if left, _ := os.ReadDir(dir); strings.Contains(fmt.Sprint(left), ".tmp.") {
					t.Errorf("left %v", left)
				}
				n.must(unix.Mount("", dir, "", unix.MS_REMOUNT, "size=4m"))
				n.must(in.Sync().Err)
			})
		}
	}
}
