// Package procscan finds pods' network namespaces through the node's /proc. A namespace is a pod's only
// if the oldest pod process in it has that pod's UID in its cgroup. Names and addresses are never used:
// both are reused, and a pod's status is stale after a reboot.
package procscan

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// ErrNone means that no process of the pod is in a namespace of its own, as before it starts.
var ErrNone = errors.New("it has no running sandbox on this node")

// podUID matches a pod's cgroup under both drivers: pod1-2 and kubepods-pod1_2.slice. A static pod's
// UID is a hash with no separators.
var podUID = regexp.MustCompile(`[/-]pod([0-9a-f][0-9a-f_-]{31,35})\b`)

type process struct {
	pid     string
	netns   uint64
	started uint64
	// uids has more than one item where Kubernetes runs inside a pod.
	uids []string
}

// Index is the node's pod namespaces at one moment.
type Index struct {
	procDir string
	// oldest has the first pod process of each namespace, oldest first.
	oldest []process
}

// Scan reads a /proc of the node's PID namespace.
func Scan(procDir string) (*Index, error) {
	var host unix.Stat_t
	if err := unix.Stat(filepath.Join(procDir, "1/ns/net"), &host); err != nil {
		return nil, remedy.Wrap(fmt.Errorf("the node's processes cannot be seen in %s: %w", procDir, err),
			"repair.repairPods=true mounts them and grants SYS_PTRACE")
	}
	listing, err := os.ReadDir(procDir)
	if err != nil {
		return nil, err
	}
	oldest := map[uint64]process{}
	for _, item := range listing {
		var netns unix.Stat_t
		if _, err := strconv.Atoi(item.Name()); err != nil || unix.Stat(filepath.Join(procDir, item.Name(), "ns/net"), &netns) != nil || netns.Ino == host.Ino {
			continue
		}
		p, file, err := pin(procDir, item.Name())
		if err != nil {
			continue // it has exited
		}
		file.Close()
		if rival, seen := oldest[p.netns]; len(p.uids) > 0 && p.netns != host.Ino && (!seen || byAge(p, rival) < 0) {
			oldest[p.netns] = p
		}
	}
	return &Index{procDir, slices.SortedFunc(maps.Values(oldest), byAge)}, nil
}

// byAge falls back on the PID because start times count in ticks of 10 ms.
func byAge(a, b process) int {
	return cmp.Or(cmp.Compare(a.started, b.started), cmp.Compare(len(a.pid), len(b.pid)), cmp.Compare(a.pid, b.pid))
}

// pin reads a process through one descriptor, which cannot come to mean a later process with the same
// PID, and opens its namespace.
func pin(procDir, pid string) (process, *os.File, error) {
	dir, err := unix.Open(filepath.Join(procDir, pid), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return process{}, nil, err
	}
	defer unix.Close(dir)
	cgroups, cgroupErr := readAt(dir, "cgroup")
	stat, statErr := readAt(dir, "stat")
	if err := errors.Join(cgroupErr, statErr); err != nil {
		return process{}, nil, err
	}
	p := process{pid: pid, uids: uidsIn(cgroups), started: startTime(stat)}
	file, err := openAt(dir, "ns/net")
	if err != nil {
		return process{}, nil, err
	}
	var netns unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &netns); err != nil {
		file.Close()
		return process{}, nil, err
	}
	p.netns = netns.Ino
	return p, file, nil
}

func openAt(dir int, name string) (*os.File, error) {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func readAt(dir int, name string) ([]byte, error) {
	file, err := openAt(dir, name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

func uidsIn(cgroups []byte) []string {
	var uids []string
	for _, match := range podUID.FindAllSubmatch(cgroups, -1) {
		if uid := strings.ReplaceAll(string(match[1]), "_", "-"); !slices.Contains(uids, uid) {
			uids = append(uids, uid)
		}
	}
	return uids
}

// startTime is field 22 of a stat file, whose field 2 is a name that may hold anything.
func startTime(stat []byte) uint64 {
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 20 {
		return 0
	}
	ticks, _ := strconv.ParseUint(string(fields[19]), 10, 64)
	return ticks
}

// Sandbox holds a pod's network namespace open.
type Sandbox struct {
	file *os.File
	// ID differs between the successive sandboxes of one pod.
	ID string
	// SharedPath names the namespace to another process in this container, for as long as the pod runs.
	SharedPath string
}

// Path names the namespace to this process until Close, whatever becomes of the pod.
func (s *Sandbox) Path() string { return fmt.Sprintf("/proc/self/fd/%d", s.file.Fd()) }

// Close lets the namespace go.
func (s *Sandbox) Close() { s.file.Close() }

// Open returns the pod's oldest namespace: any later one was made by something that runs in the pod.
func (ix *Index) Open(pod mesh.Pod) (*Sandbox, error) {
	if pod.Spec.HostNetwork {
		return nil, errors.New("it uses the host's network")
	}
	// Anyone can write a mirror annotation, so it may stand only for a static pod's UID.
	is := func(uid string) bool { return uid == pod.Metadata.UID || !strings.Contains(uid, "-") && pod.Is(uid) }
	at := slices.IndexFunc(ix.oldest, func(p process) bool { return slices.ContainsFunc(p.uids, is) })
	if at < 0 {
		return nil, ErrNone
	}
	scanned := ix.oldest[at]
	now, file, err := pin(ix.procDir, scanned.pid)
	if err != nil {
		return nil, ErrNone
	}
	if now.started != scanned.started || now.netns != scanned.netns || !slices.Equal(now.uids, scanned.uids) {
		file.Close()
		return nil, ErrNone
	}
	return &Sandbox{file, fmt.Sprintf("%d.%d", now.netns, now.started), filepath.Join(ix.procDir, now.pid, "ns/net")}, nil
}
