package enrol_test

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
)

// A new pod's check looks for its sandbox among all of the node's processes, which is slow on a busy node.
func TestAnAddDoesNotWaitForAScanOfProc(t *testing.T) {
	n := newNode(t)
	n.start()
	// A scan that opens this pipe stays there until the test closes the other end.
	process := n.proc.Add("/system.slice", testagent.NewNetns(t))
	pipe := process + "/cgroup"
	n.Must(errors.Join(unix.Mkfifo(pipe+".new", 0o600), os.Rename(pipe+".new", pipe)))

	web := n.create("web", "ambient").newSandbox()
	var scan *os.File
	n.Eventually("a scan has begun", func() bool {
		scan, _ = os.OpenFile(pipe, os.O_WRONLY|unix.O_NONBLOCK, 0) // it fails while there is no reader
		return scan != nil
	})
	err := web.add()
	n.Must(errors.Join(err, os.RemoveAll(process), scan.Close()))
	web.want(proxied)
	web.run().waitAnnotation(ambient.Enabled)
}
