//go:build soak

// Package soak starts and deletes pods on a real node while it injects faults, and counts broken promises.
package soak

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

var (
	total = flag.Int("pods", 1000, "how many pods to add and delete")
	seed  = flag.Uint64("seed", 1, "decides the order and spacing of the faults")
)

const (
	workers = 16
	// killShare is the part of the run in which the agent is killed. One agent lives through the rest,
	// so that its growth can be measured.
	killShare = 0.7
)

type soak struct {
	*testnode.Node
	working, begun, finished atomic.Int32

	mu sync.Mutex
	// throughPlugin says, for each mesh pod, whether our entry was in the configuration that added it.
	throughPlugin map[string]bool
	// The mesh pods whose first connection went past the proxy, and those that failed validation once.
	uncaptured, failedValidation []string
}

func TestSoak(t *testing.T) {
	s := &soak{Node: testnode.Start(t), throughPlugin: map[string]bool{}}
	s.Install(t)
	s.proveRefusalsShow(t)
	before, start := s.Metrics(t), time.Now()
	stopWatching := testnode.WatchConfig(t, s.checkConfig)

	var running sync.WaitGroup
	s.working.Store(workers)
	for worker := range workers {
		running.Go(func() { t.Run(fmt.Sprint("pods ", worker), s.churn) })
	}
	faults := &faults{soak: s, counts: map[string]int{}}
	running.Go(func() { t.Run("faults", faults.inject) })
	running.Wait()
	elapsed := time.Since(start)

	s.WaitForAgent(t)
	testnode.Eventually(t, "the entry to be back", s.CheckEntry)
	after, damage := s.Metrics(t), stopWatching()
	s.Uninstall(t)
	if files := s.NetFiles(t); len(files) != 1 || files[testnode.PrimaryFile].Content != faults.lastWrite() {
		damage = append(damage, fmt.Errorf("uninstalling left %v", files))
	}

	// A pod that needed repair or failed validation had no rules when its sandbox was made.
	repaired := s.repairedPods(t)
	var passedPlugin []string
	for _, name := range slices.Concat(s.uncaptured, s.failedValidation, repaired) {
		if s.throughPlugin[name] && !slices.Contains(passedPlugin, name) {
			passedPlugin = append(passedPlugin, name)
		}
	}
	refused, undeleted := s.runtimeFailures(t)
	refused = slices.DeleteFunc(refused, func(name string) bool { return name == canary })
	plainRefused := slices.DeleteFunc(slices.Clone(refused), func(name string) bool { return strings.HasPrefix(name, "mesh-") })
	missed := len(slices.DeleteFunc(slices.Collect(maps.Values(s.throughPlugin)), func(through bool) bool { return through }))
	if missed > 0 && len(repaired) == 0 {
		t.Errorf("%d pods missed the plugin, and no Event tells of a repair", missed)
	}

	var report strings.Builder
	w := tabwriter.NewWriter(&report, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%d pods added and deleted in %v, %d of them mesh pods; seed %d\n\n", s.finished.Load(), elapsed.Round(time.Second), len(s.throughPlugin), *seed)
	for _, fault := range slices.Sorted(maps.Keys(faults.counts)) {
		fmt.Fprintf(w, "%s\t%d\n", fault, faults.counts[fault])
	}
	fmt.Fprintf(w, "mesh ADDs refused, and retried\t%d\n", len(refused)-len(plainRefused))
	fmt.Fprintf(w, "mesh pods added while the entry was missing\t%d\n", missed)
	fmt.Fprintf(w, "mesh pods with the Event of a repair\t%d\n\n", len(repaired))
	for _, promise := range []struct {
		what   string
		broken []string
	}{
		{"mesh pods that passed the plugin uncaptured", passedPlugin},
		{"mesh pods that passed validation uncaptured", s.uncaptured},
		{"plain, istio-init or agent pods refused", plainRefused},
		{"DELs that the plugin failed", undeleted},
		{"damaged configuration files", errorTexts(damage)},
	} {
		fmt.Fprintf(w, "%s\t%d\n", promise.what, len(promise.broken))
		if len(promise.broken) > 0 {
			t.Errorf("%s: %v", promise.what, promise.broken[:min(10, len(promise.broken))])
		}
	}
	fmt.Fprintf(w, "\nagent\tbefore\tafter the last kill\tat the end\n")
	for _, row := range []struct {
		name, series string
		unit         float64
	}{
		{"resident MB", "process_resident_memory_bytes", 1e6},
		{"descriptors", "process_open_fds", 1},
		{"goroutines", "go_goroutines", 1},
	} {
		fmt.Fprintf(w, "%s\t%.0f\t%.0f\t%.0f\n", row.name, before[row.series]/row.unit, faults.lastAgent[row.series]/row.unit, after[row.series]/row.unit)
	}
	w.Flush()
	t.Log("\n" + report.String())
}

func errorTexts(errs []error) (all []string) {
	for _, err := range errs {
		all = append(all, err.Error())
	}
	return all
}

// churn adds and deletes pods one after another: half of them mesh pods, and a tenth istio-init pods.
func (s *soak) churn(t *testing.T) {
	defer s.working.Add(-1)
	for {
		number := int(s.begun.Add(1))
		if number > *total {
			return
		}
		var pod *corev1.Pod
		switch {
		case number%2 == 0:
			pod = s.StartPod(t, testnode.MeshPod(fmt.Sprint("mesh-", number)))
			s.recordMeshPod(t, pod)
		case number%10 == 1:
			pod = s.StartPod(t, testnode.InitPod(fmt.Sprint("init-", number)))
			if !s.StartedCaptured(t, pod) {
				t.Errorf("%s is not captured", pod.Name)
			}
		default:
			pod = s.StartPod(t, testnode.PlainPod(fmt.Sprint("plain-", number)))
			if s.StartedCaptured(t, pod) {
				t.Errorf("%s is captured", pod.Name)
			}
		}
		s.Delete(t, pod)
		if done := s.finished.Add(1); done%100 == 0 {
			t.Logf("%d pods done", done)
		}
	}
}

func (s *soak) recordMeshPod(t *testing.T, pod *corev1.Pod) {
	captured, through := s.StartedCaptured(t, pod), s.addedByPlugin(t, pod)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.throughPlugin[pod.Name] = through
	if !captured {
		s.uncaptured = append(s.uncaptured, pod.Name)
	}
	if pod.Status.InitContainerStatuses[0].RestartCount > 0 {
		s.failedValidation = append(s.failedValidation, pod.Name)
	}
}

// addedByPlugin reads the configuration that the runtime keeps for each live sandbox, to delete it with.
func (s *soak) addedByPlugin(t *testing.T, pod *corev1.Pod) bool {
	files, _ := filepath.Glob(filepath.Join(s.Dir, "lib/cni/results/primary-*")) // the pattern is well formed
	for _, file := range files {
		var kept struct{ Config []byte }
		data, err := os.ReadFile(file) // fails for pods that have just gone
		if err != nil || !strings.Contains(string(data), string(pod.UID)) || json.Unmarshal(data, &kept) != nil {
			continue
		}
		plugins, err := testnode.Plugins(kept.Config)
		if err != nil {
			t.Fatal(err)
		}
		return slices.Contains(plugins, netconf.Type)
	}
	t.Fatalf("the runtime keeps no result for %s", pod.Name)
	return false
}

func (s *soak) checkConfig() error {
	config, err := os.ReadFile(filepath.Join(s.NetDir, testnode.PrimaryFile))
	if err != nil {
		return err
	}
	plugins, err := testnode.Plugins(config)
	if err == nil && !slices.Equal(plugins, []string{"ptp"}) && !slices.Equal(plugins, []string{"ptp", netconf.Type}) {
		return fmt.Errorf("the plugins are %v", plugins)
	}
	return err
}

func (s *soak) repairedPods(t *testing.T) []string {
	names := strings.Fields(s.Kubectl(t, "get", "events", "--field-selector", "reason=CaptureRepaired", "-o", "jsonpath={.items[*].involvedObject.name}"))
	slices.Sort(names)
	return slices.Compact(names)
}

var (
	failedAdd = regexp.MustCompile(`RunPodSandbox for &PodSandboxMetadata\{Name:([^,]+),.* failed.*failed to setup network`)
	failedDel = regexp.MustCompile(`level=error.*istio-cni.* failed \(delete\)`)
)

// runtimeFailures reads containerd's log, since Events are dropped under load. It returns the pod's
// name for each ADD that failed, and the line for each DEL.
func (s *soak) runtimeFailures(t *testing.T) (adds, dels []string) {
	log, err := os.ReadFile(filepath.Join(s.Dir, "log/containerd.log"))
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(log)) {
		if match := failedAdd.FindStringSubmatch(line); match != nil {
			adds = append(adds, match[1])
		}
		if failedDel.MatchString(line) {
			dels = append(dels, line)
		}
	}
	return adds, dels
}

const canary = "canary"

// proveRefusalsShow has a pod refused on purpose, so that a count of 0 is not down to a changed log format.
func (s *soak) proveRefusalsShow(t *testing.T) {
	pod := testnode.SidecarPod(canary)
	pod.Annotations["traffic.sidecar.istio.io/excludeInboundPorts"] = "not a port"
	pod = s.Create(t, pod)
	testnode.Eventually(t, "a refusal in containerd's log", func() error {
		if refused, _ := s.runtimeFailures(t); !slices.Contains(refused, canary) {
			return fmt.Errorf("it has %v", refused)
		}
		return nil
	})
	s.Delete(t, pod)
}
