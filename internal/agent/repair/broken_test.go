package repair_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
)

func (n *node) names(selector string) string {
	list, err := n.Server.Client.CoreV1().Pods(n.Name).List(n.t.Context(), metav1.ListOptions{LabelSelector: selector})
	n.Must(err)
	var names []string
	for _, pod := range list.Items {
		names = append(names, pod.Name)
	}
	return strings.Join(names, " ")
}

func validation(edit func(*corev1.ContainerStatus)) func(*corev1.Pod) {
	return func(p *corev1.Pod) { edit(&p.Status.InitContainerStatuses[0]) }
}

func ownedBy(workload string) func(*corev1.Pod) {
	return func(p *corev1.Pod) {
		p.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "StatefulSet", Name: workload, UID: "1", Controller: new(true)}}
	}
}

func TestDeleteMode(t *testing.T) {
	n := newNode(t, testagent.Rule("", "pods", "delete"))
	broken := n.pod("broken", testagent.Broken())
	spared := []*corev1.Pod{
		n.pod("first-failure", testagent.Broken(), validation(func(s *corev1.ContainerStatus) {
			s.State, s.LastTerminationState = s.LastTerminationState, corev1.ContainerState{}
		})),
		n.pod("kata", testagent.Broken(), n.runtimeClass("kata")),
		n.pod("not-injected", testagent.Broken(), func(p *corev1.Pod) { p.Annotations = nil }),
		n.pod("other-code", testagent.Broken(), validation(func(s *corev1.ContainerStatus) { s.LastTerminationState.Terminated.ExitCode = 1 })),
		n.pod("other-container", testagent.Broken(), validation(func(s *corev1.ContainerStatus) { s.Name = "migrate" })),
		n.pod("recovered", testagent.Broken(), validation(func(s *corev1.ContainerStatus) { s.State = testagent.Running().InitContainerStatuses[0].State })),
	}

	n.Write("net.d/10-primary.conflist", "{")
	a := n.launch("REPAIR_DELETE_PODS=true")
	a.WaitMetric(gauge("uncaptured"), 2)
	n.waitChecked(broken)
	if !strings.Contains(n.names(""), "broken") {
		t.Fatal("it was deleted while its replacement could not be captured")
	}
	n.Write("net.d/10-primary.conflist", testagent.Primary)
	n.wantEvents(broken, "DeleteBrokenPod")
	a.WaitMetric(counted("delete", "success"), 1)
	n.waitChecked(spared...)
	if got, want := n.names(""), "first-failure kata not-injected other-code other-container recovered"; got != want {
		t.Errorf("got pods %q, want %q", got, want)
	}
}

func TestDeletionsAreBoundedPerWorkload(t *testing.T) {
	n := newNode(t, testagent.Rule("", "pods", "delete"))
	n.start("REPAIR_DELETE_PODS=true")
	for range 5 {
		n.wantEvents(n.pod("web-0", testagent.Broken(), ownedBy("web")), "DeleteBrokenPod")
	}
	spared := n.pod("web-0", testagent.Broken(), ownedBy("web"))
	n.wantEvents(n.pod("db-0", testagent.Broken(), ownedBy("db")), "DeleteBrokenPod")
	n.waitChecked(spared)
	n.wantEvents(spared, "DeleteLimitReached")
	if got := n.names(""); got != "web-0" {
		t.Errorf("got pods %q", got)
	}
}

func TestTheBudgetHoldsWhenWorkersDeleteAtOnce(t *testing.T) {
	n := newNode(t, testagent.Rule("", "pods", "delete"))
	proxy := n.UseProxy()
	a := n.start("REPAIR_DELETE_PODS=true")
	for range 3 {
		n.wantEvents(n.pod("web-0", testagent.Broken(), ownedBy("web")), "DeleteBrokenPod")
	}

	// Two deletions are left. None reaches the server until the agent has tried to delete nine more pods.
	proceed := make(chan struct{})
	proxy.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodDelete {
			select {
			case <-proceed:
			case <-r.Context().Done():
			}
		}
		return false
	})
	for i := range 9 {
		n.waitActing(n.pod(fmt.Sprint("web-", i+1), testagent.Broken(), ownedBy("web")))
	}
	if strings.Contains(a.Log(), "DeleteLimitReached") {
		t.Error("it says that five pods were deleted when only three were")
	}
	close(proceed)
	n.Eventually("the other pods are told of the limit", func() bool { return strings.Count(a.Log(), "event=DeleteLimitReached") == 7 })
	if left := strings.Fields(n.names("")); len(left) != 7 {
		t.Errorf("got pods %q, want 7", left)
	}
}

func TestLabelModeWithItsOwnSettings(t *testing.T) {
	n := newNode(t, testagent.Rule("", "pods/status", "patch"))
	says := func(message string) func(*corev1.Pod) {
		return validation(func(s *corev1.ContainerStatus) {
			s.Name, s.LastTerminationState.Terminated.ExitCode, s.LastTerminationState.Terminated.Message = "check", 3, message
		})
	}
	broken := n.pod("broken", testagent.Broken(), says("no capture\n"))
	otherMessage := n.pod("other-message", testagent.Broken(), says("no disk"))
	labelled := n.pod("labelled", testagent.Broken(), says("no capture"), func(p *corev1.Pod) { p.Labels["sick"] = "theirs" })
	a := n.start("REPAIR_LABEL_PODS=true", "REPAIR_BROKEN_POD_LABEL_KEY=sick", "REPAIR_BROKEN_POD_LABEL_VALUE=very", "REPAIR_INIT_CONTAINER_NAME=",
		"REPAIR_INIT_CONTAINER_EXIT_CODE=0", "REPAIR_INIT_CONTAINER_TERMINATION_MESSAGE=no capture")
	n.wantEvents(broken, "LabelBrokenPod")
	n.waitChecked(broken, otherMessage, labelled)
	a.WaitMetric(counted("label", "success"), 1)
	a.WaitMetric(counted("label", "skip"), 1)
	if got := n.names("sick=very"); got != "broken" {
		t.Errorf("labelled %q", got)
	}
}

func TestARefusedDeletionIsReported(t *testing.T) {
	n := newNode(t)
	pod := n.pod("broken", testagent.Broken())
	n.start("REPAIR_DELETE_PODS=true").WaitMetric(counted("delete", "fail"), 5)
	n.wantEvents(pod, "could not be deleted: the API server answered 403: pods \"broken\" is forbidden")
	n.wantEvents(pod, "check the agent's RBAC")
}
