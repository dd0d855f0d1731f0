package testagent

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// Netns is a new network namespace, held by a real process.
type Netns struct {
	// Path is its file in the real /proc.
	Path string
	t    testing.TB
}

// NewNetns makes a namespace that has these addresses on eth0, until the test ends.
func NewNetns(t testing.TB, addresses ...string) *Netns {
	t.Helper()
	testenv.Root(t)
	holder := exec.Command("sleep", "3600")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	testenv.Start(t, holder)
	ns := &Netns{fmt.Sprintf("/proc/%d/ns/net", holder.Process.Pid), t}
	script := "ip link set lo up; ip link add eth0 type veth peer name peer; ip link set eth0 up"
	for _, address := range addresses {
		script += "; ip address add " + address + " dev eth0"
	}
	ns.Run(script)
	return ns
}

// NetnsAt stands for a namespace that the test made in another way, such as with testnet.
func NetnsAt(t testing.TB, path string) *Netns { return &Netns{path, t} }

// Run runs a shell script in the namespace, which must succeed, and returns its output.
func (ns *Netns) Run(script string) string {
	ns.t.Helper()
	out, err := exec.Command(testenv.Program(ns.t, "nsenter"), "--net="+ns.Path, "sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; "+script).CombinedOutput()
	if err != nil {
		ns.t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// Proc stands for a node's /proc. Its namespaces are real, but the test says which cgroup each process
// is in, and its process 1 is in a namespace of the test's, never the machine's.
type Proc struct {
	Dir  string
	Host *Netns

	t    testing.TB
	pids int
}

// NewProc makes one in dir.
func NewProc(t testing.TB, dir string) *Proc {
	p := &Proc{Dir: dir, Host: NewNetns(t, "192.0.2.1/24"), t: t}
	p.Add("/init.scope", p.Host)
	return p
}

// PodCgroup is a container's cgroup under the cgroupfs driver.
func PodCgroup[UID ~string](uid UID) string {
	return "/kubepods/burstable/pod" + string(uid) + "/0123abcd"
}

// Add starts a process that is younger than all the others, and returns its folder.
func (p *Proc) Add(cgroup string, ns *Netns) string {
	p.t.Helper()
	p.pids++
	dir := filepath.Join(p.Dir, strconv.Itoa(p.pids))
	stat := fmt.Sprintf("%d (a) b) S 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 %d 0\n", p.pids, 1000+p.pids)
	// A process appears all at once.
	for _, err := range []error{
		os.MkdirAll(dir+".new/ns", 0o755),
		os.WriteFile(dir+".new/cgroup", []byte("0::"+cgroup+"\n"), 0o644),
		os.WriteFile(dir+".new/stat", []byte(stat), 0o644),
		os.Symlink(ns.Path, dir+".new/ns/net"),
		os.Rename(dir+".new", dir),
	} {
		if err != nil {
			p.t.Fatal(err)
		}
	}
	return dir
}
