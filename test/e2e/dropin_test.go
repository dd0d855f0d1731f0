//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

const dropInFolder, dropInFile = "primary", "primary/zz-istio-cni.conf"

// expectForm waits until the plugin is chained in the one form that suits the node's runtime: a drop-in
// beside an untouched file on containerd 2, and a block in the file with no drop-in on containerd 1.
func expectForm(t *testing.T, n *testnode.Node, primary string) {
	t.Helper()
	if n.Runtime == testnode.Containerd1 {
		expectLayout(t, n, []string{"ptp", netconf.Type}, testnode.PrimaryFile)
		return
	}
	expectLayout(t, n, []string{"ptp", netconf.DropInType}, testnode.PrimaryFile, dropInFolder, dropInFile)
	if got := n.NetFiles(t)[testnode.PrimaryFile].Content; got != primary {
		t.Errorf("the primary's file is now:\n%s", got)
	}
}

// expectLayout waits until the configuration directory has exactly these paths, in order, and the runtime
// would call exactly this chain.
func expectLayout(t *testing.T, n *testnode.Node, chain []string, paths ...string) {
	t.Helper()
	testnode.Eventually(t, fmt.Sprintf("the chain %v from the files %v", chain, paths), func() error {
		gotChain, err := n.Chain()
		gotPaths := slices.Sorted(maps.Keys(n.NetFiles(t)))
		if err == nil && (!slices.Equal(gotChain, chain) || !slices.Equal(gotPaths, paths)) {
			return fmt.Errorf("it is %v from %v", gotChain, gotPaths)
		}
		return err
	})
}

// exclusiveOwner is a primary CNI like Cilium with cni.exclusive. Every 5 ms it undoes any edit of its file,
// and renames any other configuration beside it. It also writes its file afresh each second.
type exclusiveOwner struct {
	n *testnode.Node

	mu        sync.Mutex
	config    string
	lastWrite time.Time
}

// enforce returns an error for whatever it had to undo.
func (o *exclusiveOwner) enforce() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	var errs []error
	content, err := os.ReadFile(filepath.Join(o.n.NetDir, testnode.PrimaryFile))
	if string(content) != o.config {
		errs = append(errs, err, fmt.Errorf("its file was changed to %s", content))
	}
	if errs != nil || time.Since(o.lastWrite) > time.Second {
		errs, o.lastWrite = append(errs, o.n.WritePrimary(o.config)), time.Now()
	}
	entries, err := os.ReadDir(o.n.NetDir)
	for _, e := range entries {
		if !e.IsDir() && e.Name() != testnode.PrimaryFile && slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(e.Name())) {
			path := filepath.Join(o.n.NetDir, e.Name())
			errs = append(errs, fmt.Errorf("%s was put beside its file", e.Name()), os.Rename(path, path+".bak"))
		}
	}
	return errors.Join(append(errs, err)...)
}

func (o *exclusiveOwner) reconfigure(config string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.config = config
	return o.n.WritePrimary(config)
}

func TestNoPodEscapesAnOwnerThatUndoesEveryEdit(t *testing.T) {
	n := newNodeOn(t, testnode.Containerd2)
	before := n.NetFiles(t)
	owner := &exclusiveOwner{n: n, config: testnode.PrimaryConfig}
	stopOwner := sync.OnceValue(testnode.WatchConfig(t, owner.enforce))
	defer stopOwner()

	// With no repair and no istio-validation, nothing covers for the plugin.
	n.Install(t, "repair.enabled=false")
	expectForm(t, n, testnode.PrimaryConfig)
	expectEntryThroughout := watchEntry(t, n)
	pods := startAll(t, n, testnode.SidecarPod("mesh-a"), testnode.SidecarPod("mesh-b"), testnode.PlainPod("plain"))
	load := startLoad(t, n, pods["mesh-a"])
	defer load.stop()

	load.during(t, "agent's run", func() {})
	load.during(t, "agent's restarts", func() {
		old := n.WaitForAgent(t)
		n.Kubectl(t, "-n", testnode.Namespace, "rollout", "restart", "daemonset/istio-cni-node")
		agent := n.WaitForAgent(t)
		if agent.UID == old.UID {
			t.Fatal("the agent's pod was not replaced")
		}
		n.Kill(t, n.PID(t, agent, "install-cni"))
		n.WaitFor(t, agent, "to be restarted", func(pod *corev1.Pod) bool { return pod.Status.ContainerStatuses[0].RestartCount > 0 })
	})
	resume := n.Pause(t, n.PID(t, n.WaitForAgent(t), "install-cni"))
	load.during(t, "agent's hang", func() {})
	resume()
	load.stop()
	n.WaitForAgent(t)

	// With its image gone the agent cannot win the race, so the mesh pods meet a node that has only its disks.
	n.RemoveCNIImage(t)
	agent := n.Agent(t)
	n.Kubectl(t, "delete", "events", "--all")
	n.Reboot(t, func() {
		if err := owner.reconfigure(testnode.PrimaryRevision(1)); err != nil {
			t.Fatal(err)
		}
	})
	n.ExpectUncaptured(t, n.WaitForNewSandbox(t, pods["plain"]))
	meshPods := []*corev1.Pod{pods["mesh-a"], pods["mesh-b"]}
	for _, pod := range meshPods {
		waitForRefusal(t, n, pod)
	}
	n.LoadCNIImage(t)
	n.WaitForNewSandbox(t, agent)
	for _, pod := range meshPods {
		pod = n.WaitForNewSandbox(t, pod)
		if !n.StartedCaptured(t, pod) {
			t.Errorf("pod %s came back before its capture", pod.Name)
		}
		n.ExpectCaptured(t, pod)
	}
	expectForm(t, n, testnode.PrimaryRevision(1))
	expectEntryThroughout()

	n.Uninstall(t)
	if undone := stopOwner(); len(undone) > 0 {
		t.Errorf("the owner had to step in %d times, first because %v", len(undone), undone[0])
	}
	primary := before[testnode.PrimaryFile]
	primary.Content = testnode.PrimaryRevision(1)
	expectNetFiles(t, n, map[string]testnode.File{testnode.PrimaryFile: primary})
}
