// Package testnet makes throwaway network namespaces and sends real connections through them, for
// tests, benchmarks and the demo. The namespaces have no name and no link to the machine's own, and
// end with the process.
package testnet

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// Namespace is a network namespace with lo up. It is held only by an open descriptor, so the kernel
// removes it, with its links and rules, after Close or when the process ends, however it ends.
type Namespace struct {
	// Path names it to other processes.
	Path   string
	handle ns.NetNS
}

// NewNamespace makes an empty network namespace.
func NewNamespace() (*Namespace, error) {
	handle, err := ns.TempNetNS()
	if err != nil {
		return nil, remedy.Wrap(fmt.Errorf("make a network namespace: %w", err), "run as root")
	}
	return setUp(handle)
}

// OpenNamespace takes over a namespace that a test made in another way.
func OpenNamespace(path string) (*Namespace, error) {
	handle, err := ns.GetNS(path)
	if err != nil {
		return nil, err
	}
	return setUp(handle)
}

// setUp brings lo up. It also turns off duplicate address detection, so that IPv6 addresses work at
// once, and reverse path filtering, which a new namespace may inherit from the machine.
func setUp(handle ns.NetNS) (*Namespace, error) {
	n := &Namespace{fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), handle.Fd()), handle}
	return n, n.Do(func() error {
		for key, value := range map[string]string{
			"ipv6/conf/default/accept_dad": "0", "ipv4/conf/all/rp_filter": "0", "ipv4/conf/default/rp_filter": "0",
		} {
			if err := os.WriteFile("/proc/sys/net/"+key, []byte(value), 0); err != nil && !os.IsNotExist(err) {
				return err
			}
		}
		return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
	})
}

// Close lets the namespace go. A second call does nothing.
func (n *Namespace) Close() { n.handle.Close() }

// Do runs fn on a thread in the namespace.
func (n *Namespace) Do(fn func() error) error {
	return n.handle.Do(func(ns.NetNS) error { return fn() })
}

// User is who owns a socket.
type User struct{ UID, GID uint32 }

// As is Do, with the sockets that fn makes belonging to the user.
func (n *Namespace) As(user User, fn func() error) error {
	return n.Do(func() error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		// Unlike setuid, these change only this thread, and they are what netfilter's owner match looks at.
		become := func(u User) { _, _ = unix.Setfsgid(int(u.GID)), unix.Setfsuid(int(u.UID)) } // they report no errors
		become(user)
		defer become(User{})
		return fn()
	})
}

// Run runs a program in the namespace and returns what it printed.
func (n *Namespace) Run(stdin string, argv ...string) (output string, err error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin = strings.NewReader(stdin)
	err = n.Do(func() error {
		out, err := cmd.CombinedOutput()
		output = string(out)
		if err != nil {
			return fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, out)
		}
		return nil
	})
	return output, err
}
