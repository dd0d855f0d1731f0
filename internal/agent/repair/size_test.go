package repair_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

func TestAPodWithThousandsOfMistakesIsRepairedFirstAndToldOfFew(t *testing.T) {
	n := newNodeWithProc(t)
	huge := n.pod("huge", starting, func(p *corev1.Pod) {
		for i := range 8000 {
			p.Annotations[fmt.Sprint("traffic.sidecar.istio.io/", 1000+i)] = ""
		}
	})
	hugeTraffic := n.sandbox(huge).traffic
	other := n.pod("other", starting)
	otherTraffic := n.sandbox(other).traffic
	n.start(inPlace)
	const typo = "MisspeltAnnotation"
	n.wantEvents(other, "CaptureRepaired")
	n.waitChecked(huge)
	n.Eventually("the Events have arrived", func() bool { return len(n.Events(huge)) >= n.logged(huge) })
	n.wantEvents(huge, "CaptureRepaired", typo, typo, typo, typo, typo, "the rest are not shown")
	hugeTraffic.WantCaptured(true)
	otherTraffic.WantCaptured(true)
	if first := n.firstLogged(huge); first != "CaptureRepaired" {
		t.Errorf("%s came before the repair", first)
	}

	// Each edit brings five new typos to the front.
	for round := 3; round > 0; round-- {
		const key = `"traffic.sidecar.istio.io/0%[1]d`
		n.patch(huge, fmt.Sprintf(`{"metadata":{"annotations":{`+key+`a":"",`+key+`b":"",`+key+`c":"",`+key+`d":"",`+key+`e":""}}}`, round))
		n.waitChecked(huge)
	}
	if got := n.logged(huge); got != 1+10 {
		t.Errorf("the agent logged %d Events, want the repair and 10 warnings", got)
	}
}

func TestRepairGoesByContainersAndNotByTheStatusAnnotation(t *testing.T) {
	n := newNodeWithProc(t)
	pod := n.pod("copied", starting, func(p *corev1.Pod) { p.Annotations[sidecar.Status] = `{"initContainers":["istio-init"]}` })
	traffic := n.sandbox(pod).traffic
	n.start(inPlace)
	n.wantEvents(pod, "CaptureRepaired", "StatusOutOfDate")
	traffic.WantCaptured(true)
}

// firstLogged is the reason of the first Event about a pod in the agent's log.
func (n *node) firstLogged(pod *corev1.Pod) string {
	_, rest, _ := strings.Cut(n.agent.Log(), fmt.Sprintf(" pod=%s/%s event=", pod.Namespace, pod.Name))
	reason, _, _ := strings.Cut(rest, "\n")
	return reason
}
