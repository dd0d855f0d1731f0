package install

import (
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// smallDisk mounts a small file system over an empty directory, and returns what fills it up.
func (n *node) smallDisk(dir string) (fill func()) {
	n.t.Helper()
	useOwnThread(n.t)
	n.must(unix.Unshare(unix.CLONE_NEWNS))
	n.must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	n.must(unix.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
	n.t.Cleanup(func() { n.must(unix.Unmount(dir, unix.MNT_DETACH)) })
	return func() {
		if os.WriteFile(dir+"/filler", make([]byte, 1<<20), 0o600) == nil {
			n.t.Fatal("the disk did not fill up")
		}
	}
}

func TestAFullDirectoryDoesNotKeepThePluginOut(t *testing.T) {
	for stage, prepare := range map[Stage]func(*node) (dir, changing string){
		StageBinaries:   func(n *node) (string, string) { return n.BinDir, n.SourceDir + "/istio-cni" },
		StageKubeconfig: func(n *node) (string, string) { return n.Entry.RunDir, n.TokenFile },
	} {
		n := newListNode(t)
		dir, changing := prepare(n)
		fill := n.smallDisk(dir)
		in := n.installerOn(containerd1)
		n.sync(in, FormInline)
		fill()
		n.write(changing, "a newer one")
		n.write(n.conf(primaryFile), listNamed("a"))
		status := n.installerOn(containerd1).Sync()
		wantRemedy(t, status.Err, "free some space")
		if status.Stage != stage || status.Placement.Form != FormInline {
			t.Errorf("got %+v, want the plugin in place and a failure at stage %d", status, stage)
		}
		n.wantLoaded(n.loaded(), byBlock)

		n.must(os.Remove(dir + "/filler"))
		n.sync(n.installerOn(containerd1), FormInline)
	}
}

func paddedList(size int) string {
	return `{"cniVersion":"1.0.0","name":"a","plugins":[{"type":"ptp","pad":"` + strings.Repeat("x", size) + `"}]}`
}

func TestUnchangedFilesAreNotParsedAgain(t *testing.T) {
	t.Parallel()
	n := newListNode(t)
	in := n.installerOn(containerd1)
	n.sync(in, FormInline)
	time.Sleep(timestampStep + 50*time.Millisecond)
	n.sync(in, FormInline)
	parsed := in.entry.files.parsed
	in.entry.plan.warning = "this plan was used again"
	n.sync(in, FormInline)
	if in.entry.files.parsed != parsed || in.entry.lastWarning == "" {
		t.Errorf("%d files were parsed, and the warning is %q", in.entry.files.parsed-parsed, in.entry.lastWarning)
	}

	// A change that keeps the inode and the size is seen all the same.
	n.write(n.conf(primaryFile), strings.Replace(read(n.conf(primaryFile)), `"info"`, `"warn"`, 1))
	if status := in.Sync(); !status.Wrote {
		t.Errorf("an edit went unnoticed: %+v", status)
	}
}

func TestTheSizeLimit(t *testing.T) {
	t.Parallel()
	n := newNode(t, "")
	fits := maxFileSize - len(paddedList(0))
	n.write(n.conf(primaryFile), paddedList(fits+1))
	err := n.installer().Sync().Err
	wantError(t, err, primaryFile, "larger than 4 MiB")
	wantRemedy(t, err, "make it smaller")

	n.write(n.conf(primaryFile), paddedList(fits))
	n.install()
	n.uninstall()
	if read(n.conf(primaryFile)) != paddedList(fits) {
		t.Error("a file that our block took past the limit did not get its bytes back")
	}
}
