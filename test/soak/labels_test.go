//go:build soak

package soak

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// flipLabel takes running pods into the mesh and out again, or out and in again, and waits for each state.
func (s *soak) flipLabel(t *testing.T, r turn) {
	switch joiner, leaver := s.residents.joiner, s.residents.leaver; r.number % 3 {
	case 0:
		label := func(value string) { s.labelNamespace(t, flippedNamespace, value) }
		s.flip(t, r, label, "", "ambient", enrolled, s.residents.neighbours...)
		s.Delete(t, s.startAmbient(t, probedPod(flippedNamespace, fmt.Sprint(ambientByNamespace, "-flip-", r.number))))
		s.flip(t, r, label, "ambient", "", released, s.residents.neighbours...)
		s.Delete(t, s.startPlain(t, probedPod(flippedNamespace, fmt.Sprint(plain, "-flip-", r.number))))
	case 1:
		label := func(value string) { s.labelPod(t, joiner, value) }
		s.flip(t, r, label, "", "ambient", enrolled, joiner)
		s.flip(t, r, label, "ambient", "", released, joiner)
	case 2:
		label := func(value string) { s.labelPod(t, leaver, value) }
		s.flip(t, r, label, "", "none", released, leaver)
		s.flip(t, r, label, "none", "", enrolled, leaver)
	}
}

// flip sometimes changes its mind twice on the way, while the agent is still at work on the change before.
func (s *soak) flip(t *testing.T, r turn, label func(value string), from, to string, want state, pods ...*resident) {
	values := []string{to}
	if r.IntN(3) == 0 {
		values = []string{to, from, to}
	}
	for _, value := range values {
		time.Sleep(r.upTo(1500 * time.Millisecond))
		label(value)
	}
	s.count(faultsSection, "labels of pods and namespaces flipped", len(values))
	for _, pod := range pods {
		s.waitForState(t, pod, want)
	}
}

// labelPatch removes the label if the value is empty.
func labelPatch(value string) []byte {
	if value == "" {
		return fmt.Appendf(nil, `{"metadata":{"labels":{%q:null}}}`, modeLabel)
	}
	return fmt.Appendf(nil, `{"metadata":{"labels":{%q:%q}}}`, modeLabel, value)
}

func (s *soak) labelNamespace(t *testing.T, name, value string) {
	if _, err := s.Client.CoreV1().Namespaces().Patch(t.Context(), name, types.MergePatchType, labelPatch(value), metav1.PatchOptions{}); err != nil {
		t.Fatal(err)
	}
}

func (s *soak) labelPod(t *testing.T, pod *resident, value string) {
	if _, err := s.Client.CoreV1().Pods(pod.Namespace).Patch(t.Context(), pod.Name, types.MergePatchType, labelPatch(value), metav1.PatchOptions{}); err != nil {
		t.Fatal(err)
	}
}
