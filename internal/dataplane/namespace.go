// Package dataplane makes one pod's network namespace match a wanted State. It holds the pod's lock,
// chooses the backend, and keeps the addresses and routes in step with the rules. What the rules
// should be is its callers' business: the plugin, istio-init, repair, enrolment and doctor.
package dataplane

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const ownNamespace = "/proc/thread-self/ns/net"

// Namespace is an open network namespace. It stays the same one even if its path is reused.
//
// A thread is in only one network namespace, so each method runs its work on a thread that it has
// moved into this one. Methods may be called from several goroutines. Those that read or change rules
// take a lock on the namespace itself, which excludes other processes too but delays no other pod.
type Namespace struct {
	handle handle
	id     NamespaceID
	// own is true for this process's namespace, which needs no entering and so no SYS_ADMIN.
	own bool
	// ambientRules is for Fingerprint.
	ambientRules detect.Checksummer
}

// Open opens the namespace at path, or this process's own if path is empty.
func Open(path string) (*Namespace, error) {
	if path == "" {
		path = ownNamespace
	}
	handle, err := ns.GetNS(path)
	if err != nil {
		return nil, remedy.Wrap(fmt.Errorf("open the network namespace %s: %w", path, err), "name a file such as /run/netns/NAME or /proc/PID/ns/net")
	}
	return adopt(handle)
}

// Temporary makes an empty namespace with lo up, which the kernel deletes once it is closed.
func Temporary() (*Namespace, error) {
	handle, err := newNamespace()
	if err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	n, err := adopt(handle)
	if err != nil {
		return nil, err
	}
	if err := n.Do(func() error { return netlink.LinkSetUp(loopback()) }); err != nil {
		n.Close()
		return nil, fmt.Errorf("bring lo up in a new network namespace: %w", err)
	}
	return n, nil
}

// newNamespace makes one on a thread that ends afterwards. The library's TempNetNS finds its thread by
// process ID, so where /proc belongs to another PID namespace it can return another process's namespace.
func newNamespace() (handle ns.NetNS, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // the first thread must stay at home; see visit
			defer runtime.UnlockOSThread()
			handle, err = newNamespace()
			return
		}
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			handle, err = ns.GetNS(ownNamespace)
		}
	}()
	<-done
	return handle, err
}

// Close releases the namespace.
func (n *Namespace) Close() error { return n.handle.Close() }

// IsOwn reports whether this is the process's own namespace.
func (n *Namespace) IsOwn() bool { return n.own }

// Do runs fn on a thread in the namespace. Goroutines that fn starts are not in it.
//
// The library has a Do too, but it finds its thread by process ID, which fails where /proc belongs to
// another PID namespace, and its errors hide whether privileges were what was missing.
func (n *Namespace) Do(fn func() error) error {
	if n.own {
		return fn()
	}
	done := make(chan error, 1)
	go func() { done <- n.visit(fn) }()
	return <-done
}

// visit moves its goroutine's thread into the namespace and back. A thread that cannot return stays
// locked to the goroutine, so Go discards it when the goroutine ends and runs nothing else in the pod.
func (n *Namespace) visit(fn func() error) error {
	runtime.LockOSThread()
	// The process's first thread must stay at home: /proc shows its namespace as the whole process's, and
	// Go never discards it. While it is held here, another goroutine cannot get it.
	if unix.Gettid() == unix.Getpid() {
		defer runtime.UnlockOSThread()
		return n.Do(fn)
	}
	home, err := unix.Open(ownNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("open %s: %w", ownNamespace, err)
	}
	defer unix.Close(home)
	if err := unix.Setns(int(n.handle.Fd()), unix.CLONE_NEWNET); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the network namespace %s: %w", n.handle.Path(), err)
	}
	err = fn()
	if unix.Setns(home, unix.CLONE_NEWNET) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// Addrs returns the addresses of every interface.
func (n *Namespace) Addrs() (addrs []netip.Addr, err error) {
	err = n.Do(func() error {
		addrs, err = listAddrs()
		return err
	})
	return addrs, err
}

func listAddrs() ([]netip.Addr, error) {
	list, err := RetryDump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the pod's addresses: %w", err)
	}
	var addrs []netip.Addr
	for _, a := range list {
		if addr, ok := netip.AddrFromSlice(a.IP); ok {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs, nil
}

// loopbackHasIPv6 reports whether lo can have IPv6 addresses and routes. While it is down it has none
// yet, and only the setting tells.
func loopbackHasIPv6(addrs []netip.Addr) bool {
	if slices.Contains(addrs, netip.IPv6Loopback()) {
		return true
	}
	disabled, _ := os.ReadFile("/proc/sys/net/ipv6/conf/lo/disable_ipv6") // absent if the kernel has no IPv6
	return strings.TrimSpace(string(disabled)) == "0"
}

// RetryDump repeats a listing that a concurrent change cut short, as IPv6 autoconfiguration does in a new pod.
func RetryDump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 10 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// locked runs fn in the namespace while holding its lock. Every path to a namespace is the same
// inode, so the plugin, repair and istio-init exclude each other, and no other pod waits.
func (n *Namespace) locked(ctx context.Context, fn func() error) error {
	const retry = 2 * time.Millisecond
	// A descriptor of its own, because goroutines that share one share its lock.
	file, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", n.handle.Fd()))
	if err != nil {
		return fmt.Errorf("lock the network namespace: %w", err)
	}
	defer file.Close()
	// Any other error is a sandbox that cannot lock this file, where nothing else can program the pod.
	for errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		select {
		case <-ctx.Done():
			return remedy.Wrap(fmt.Errorf("another process holds the lock on %s: %w", n.handle.Path(), ctx.Err()), "lslocks names it")
		case <-time.After(retry):
		}
	}
	// A child that another goroutine is starting holds a copy of the descriptor, so closing is not enough.
	defer unix.Flock(int(file.Fd()), unix.LOCK_UN) //nolint:errcheck // closing unlocks it too
	return n.doPrivileged(fn)
}

// doPrivileged is Do for work that needs capabilities. It adds the remedy for lacking them.
func (n *Namespace) doPrivileged(fn func() error) error {
	err := n.Do(fn)
	if errors.Is(err, os.ErrPermission) {
		return remedy.Wrap(err, "run as root with NET_ADMIN and NET_RAW, and SYS_ADMIN for another namespace")
	}
	return err
}

// inOtherUserNamespace reports whether the pod has hostUsers: false and this process is outside it.
func (n *Namespace) inOtherUserNamespace() bool {
	owner, err := unix.IoctlRetInt(int(n.handle.Fd()), unix.NS_GET_USERNS)
	if err != nil {
		return false
	}
	defer unix.Close(owner)
	return !sameFile(owner, "/proc/self/ns/user")
}

func sameFile(fd int, path string) bool {
	var a, b unix.Stat_t
	return unix.Fstat(fd, &a) == nil && unix.Stat(path, &b) == nil && a.Dev == b.Dev && a.Ino == b.Ino
}
