//go:build soak

package soak

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// A kind of pod, which is also the start of its name.
type kind string

const (
	sidecar kind = "sidecar"
	// ambientPod has the label itself, and ambientByNamespace is in a namespace that has it.
	ambientPod         kind = "ambient"
	ambientByNamespace kind = "ambientns"
	istioInit          kind = "init"
	plain              kind = "plain"
)

func kindOf(podName string) kind {
	prefix, _, _ := strings.Cut(podName, "-")
	return kind(prefix)
}

// needsPlugin reports whether the plugin has to capture such a pod, and so may refuse it.
func (k kind) needsPlugin() bool { return k == sidecar || k == ambientPod || k == ambientByNamespace }

var (
	ambientMix = []kind{sidecar, ambientPod, plain, ambientByNamespace, sidecar, ambientPod, plain, ambientByNamespace, sidecar, istioInit}
	sidecarMix = []kind{sidecar, istioInit, sidecar, plain, sidecar, plain, sidecar, plain, sidecar, plain}
)

func (s *soak) addAndDelete(t *testing.T, number int) {
	mix := sidecarMix
	if s.ambient {
		mix = ambientMix
	}
	kind := mix[number%len(mix)]
	name := fmt.Sprint(kind, "-", number)
	s.underWay.Store(name, time.Now())
	defer s.underWay.Delete(name)
	var pod *corev1.Pod
	switch kind {
	case sidecar:
		pod = s.startSidecar(t, testnode.MeshPod(name))
	case ambientPod:
		pod = s.startAmbient(t, testnode.AmbientPod(name))
	case ambientByNamespace:
		pod = s.startAmbient(t, probedPod(ambientNamespace, name))
	case istioInit:
		pod = s.StartPod(t, testnode.InitPod(name))
		s.count(podsSection, "istio-init pods", 1)
		if !s.StartedCaptured(t, pod) {
			s.broke(startedUncaptured, "%s", name)
		}
	case plain:
		pod = s.startPlain(t, testnode.PlainPod(name))
	}
	s.Delete(t, pod)
	if done := s.finished.Add(1); done%100 == 0 {
		t.Logf("%d pods done", done)
	}
}

func (s *soak) startPlain(t *testing.T, pod *corev1.Pod) *corev1.Pod {
	pod = s.StartPod(t, pod)
	s.count(podsSection, "plain pods", 1)
	if s.StartedCaptured(t, pod) {
		s.broke(plainCaptured, "%s at its start", pod.Name)
	}
	return pod
}

func (s *soak) startSidecar(t *testing.T, pod *corev1.Pod) *corev1.Pod {
	pod = s.StartPod(t, pod)
	s.count(podsSection, "sidecar pods", 1)
	captured := s.StartedCaptured(t, pod)
	if !captured {
		s.broke(startedUncaptured, "%s", pod.Name)
	}
	// A drop-in is never missing, so with one no pod has that excuse.
	if s.Runtime == testnode.Containerd1 && !s.addedByPlugin(t, pod) {
		s.missedPlugin.Store(pod.Name, true)
	} else if !captured || pod.Status.InitContainerStatuses[0].RestartCount > 0 {
		s.broke(passedPlugin, "%s", pod.Name)
	}
	return pod
}

func (s *soak) startAmbient(t *testing.T, pod *corev1.Pod) *corev1.Pod {
	created := time.Now()
	pod = s.StartPod(t, pod)
	s.count(podsSection, "ambient pods", 1)
	if !s.StartedCaptured(t, pod) {
		s.broke(startedUncaptured, "%s", pod.Name)
		s.broke(passedPlugin, "%s", pod.Name)
	}
	s.judgeNewPodsProbes(t, pod, created)
	return pod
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

// judgeRepairs holds each repair against the plugin, unless the pod missed it or had its rules flushed: a
// pod that needed one had no rules when its sandbox was made.
func (s *soak) judgeRepairs(t *testing.T) {
	repaired := strings.Fields(s.Kubectl(t, "get", "events", "--all-namespaces", "--field-selector", "reason=CaptureRepaired",
		"-o", "jsonpath={.items[*].involvedObject.name}"))
	slices.Sort(repaired)
	repaired = slices.DeleteFunc(slices.Compact(repaired), func(name string) bool {
		return slices.ContainsFunc(s.residents.captured, func(r *resident) bool { return r.Name == name })
	})
	for _, name := range repaired {
		if _, missed := s.missedPlugin.Load(name); !missed {
			s.broke(passedPlugin, "%s", name)
		}
	}
	missed := 0
	for range s.missedPlugin.Range {
		missed++
	}
	if missed > 0 && len(repaired) == 0 {
		t.Errorf("%d pods missed the plugin, and no Event tells of a repair", missed)
	}
	s.count(effectsSection, "mesh pods added while the entry was missing", missed)
	s.count(effectsSection, "new mesh pods with the Event of a repair", len(repaired))
}
