// Package dataplane programs one pod's network namespace: it picks the backend, holds the pod's lock,
// and keeps the routes in step with the rules. The plugin, istio-init and repair all go through it.
package dataplane

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const ownNamespace = "/proc/thread-self/ns/net"

// Namespace is an open network namespace. It stays the same one even if its path is reused.
type Namespace struct {
	handle ns.NetNS
	// own is true for this process's namespace, which needs no entering and so no SYS_ADMIN.
	own bool
}

// Open opens the namespace at path, or this process's own if path is empty.
func Open(path string) (*Namespace, error) {
	if path == "" {
		path = ownNamespace
	}
	handle, err := ns.GetNS(path)
	if err != nil {
		return nil, fmt.Errorf("open the network namespace %s: %w; name a file such as /run/netns/NAME or /proc/PID/ns/net", path, err)
	}
	return &Namespace{handle, sameFile(int(handle.Fd()), ownNamespace)}, nil
}

// Close releases the namespace.
func (n *Namespace) Close() error { return n.handle.Close() }

// IsOwn reports whether this is the process's own namespace.
func (n *Namespace) IsOwn() bool { return n.own }

// Do runs fn with the calling thread in the namespace. Goroutines that fn starts are not in it.
func (n *Namespace) Do(fn func() error) error {
	if n.own {
		return fn()
	}
	// The library's Do moves to another thread and back, which costs an ADD more than the namespace does.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := unix.Open(ownNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", ownNamespace, err)
	}
	defer unix.Close(home)
	if err := unix.Setns(int(n.handle.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the network namespace %s: %w", n.handle.Path(), err)
	}
	defer func() {
		if err := unix.Setns(home, unix.CLONE_NEWNET); err != nil {
			panic("a thread cannot leave a pod's network namespace: " + err.Error())
		}
	}()
	return fn()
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
	list, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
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

// dump repeats a listing that a concurrent change cut short, as IPv6 autoconfiguration does in a new pod.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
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
			return fmt.Errorf("another process holds the lock on %s: %w; lslocks names it", n.handle.Path(), ctx.Err())
		case <-time.After(retry):
		}
	}
	// A child that another goroutine is starting holds a copy of the descriptor, so closing is not enough.
	defer unix.Flock(int(file.Fd()), unix.LOCK_UN) //nolint:errcheck // closing unlocks it too
	return n.do(fn)
}

// do is Do with the remedy for missing privileges.
func (n *Namespace) do(fn func() error) error {
	err := n.Do(fn)
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w; run as root with NET_ADMIN and NET_RAW, and SYS_ADMIN for another namespace", err)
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
