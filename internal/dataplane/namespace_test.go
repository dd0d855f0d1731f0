package dataplane

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

func temporary(t *testing.T) *Namespace {
	t.Helper()
	testenv.Root(t)
	netns, err := Temporary()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { netns.Close() })
	return netns
}

func TestATemporaryNamespaceHasOnlyLoopback(t *testing.T) {
	var up []string
	err := temporary(t).Do(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			if link.Flags&net.FlagUp != 0 {
				up = append(up, link.Name)
			}
		}
		return err
	})
	if err != nil || len(up) != 1 || up[0] != "lo" {
		t.Errorf("the links that are up are %v (%v)", up, err)
	}
}

// A scan of /proc would take an agent that showed up in a pod's namespace for that pod's oldest process.
func TestTheProcessItselfNeverAppearsInTheNamespace(t *testing.T) {
	netns := temporary(t)
	var visitors sync.WaitGroup
	for range 4 {
		visitors.Go(func() {
			for range 250 {
				err := netns.Do(func() error {
					if sameFile(int(netns.handle.Fd()), "/proc/self/ns/net") {
						return errors.New("/proc shows the process in the namespace")
					}
					return nil
				})
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	visitors.Wait()
}

func TestAThreadThatCannotReturnIsDiscarded(t *testing.T) {
	netns := temporary(t)
	var thread int
	// Capabilities belong to a thread, and one that has none cannot change its namespace again.
	strand := func() error {
		thread = unix.Gettid()
		var none [2]unix.CapUserData
		return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
	}
	if err := netns.Do(strand); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		if _, err := os.Stat(fmt.Sprintf("/proc/self/task/%d", thread)); errors.Is(err, os.ErrNotExist) {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("thread %d still runs in the pod's namespace", thread)
		}
	}
	if _, err := netns.Addrs(); err != nil {
		t.Errorf("the namespace cannot be used afterwards: %v", err)
	}
}
