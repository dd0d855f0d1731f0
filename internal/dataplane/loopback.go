package dataplane

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
)

const (
	// loopbackStartTimeout is all that a pod loses under a runtime that brings lo up only after the plugins.
	loopbackStartTimeout = time.Second
	// loopbackRunTimeout applies once the plugin has been seen running.
	loopbackRunTimeout = 10 * time.Second
	loopbackPoll       = 2 * time.Millisecond
)

// awaitLoopbackPlugin returns once it is safe to add an address to lo, or it is too late to go on waiting.
//
// containerd runs CNI's loopback plugin at the same time as the pod's network, of which we are part. That
// plugin brings lo up, and then fails the sandbox if lo has an address such as ::6. So it is done when lo is
// up and its process is gone. It nearly always is by now, as the primary CNI has run in the meantime.
func awaitLoopbackPlugin(ctx context.Context, netnsPath string) {
	for start := time.Now(); ctx.Err() == nil; time.Sleep(loopbackPoll) {
		// In this order, or the plugin could start and bring lo up between the two looks.
		lo, err := netlink.LinkByIndex(loopbackIndex)
		up := err != nil || lo.Attrs().Flags&net.FlagUp != 0
		running := loopbackPluginRuns(netnsPath)
		waited := time.Since(start)
		if !running && (up || waited > loopbackStartTimeout) || waited > loopbackRunTimeout {
			return
		}
	}
}

// loopbackPluginRuns looks among the other children of the runtime for one that was called for this pod's lo.
func loopbackPluginRuns(netnsPath string) bool {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", os.Getppid())) // fails only on a bad pattern
	for _, list := range lists {
		children, _ := os.ReadFile(list) // threads and processes come and go
		for pid := range strings.FieldsSeq(string(children)) {
			environ, _ := os.ReadFile(filepath.Join("/proc", pid, "environ"))
			variables := strings.Split(string(environ), "\x00")
			if slices.Contains(variables, "CNI_IFNAME=lo") && slices.Contains(variables, "CNI_NETNS="+netnsPath) && pid != fmt.Sprint(os.Getpid()) {
				return true
			}
		}
	}
	return false
}
