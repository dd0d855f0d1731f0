package cli

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// This server does not serve MutatingAdmissionPolicy; the controller's tests have one that does.
func TestNoNodeKeepsTheStartupTaint(t *testing.T) {
	const install, other = "install -y --set profile=cni --set values.cni.startupTaint.enabled=", "dedicated:NoSchedule"
	s := newSession(t)
	t.Cleanup(func() { s.kubectl("delete", "nodes", "--all") })
	objects := []string{"clusterrole/istio-cni-startup-taint", "clusterrolebinding/istio-cni-startup-taint", "validatingadmissionpolicy/istio-cni-startup-taint", "validatingadmissionpolicybinding/istio-cni-startup-taint"}
	for name, end := range map[string]string{"off": install + "false", "uninstalled": "uninstall -y --revision default"} {
		s.ok(install + "true")
		s.has(true, objects...)
		s.has(false, "job/istio-cni-untaint", "clusterrole/istio-cni-untaint")
		before := s.Register(t, testkube.NewNode(name, other, "cni.istio.io/not-ready:NoSchedule"))
		s.ok("verify-install")
		s.ok(install + "true")
		s.ok(end + " --dry-run")
		if got := s.Taints(t, name); got != before {
			t.Errorf("while the taint is on, the node's taints became %q", got)
		}
		s.ok(end, "nodes freed of the taint cni.istio.io/not-ready: 1")
		s.has(false, objects...)
		if got := s.Taints(t, name); got != other+" "+testkube.NotReady {
			t.Errorf("after %s, the node's taints are %q", end, got)
		}
	}
}

func TestAKeyChangeThatCouldNotFreeANodeIsFinishedByTheNextRun(t *testing.T) {
	const install = "install -y --set profile=cni --set values.cni.startupTaint.enabled=true --set values.cni.startupTaint.key="
	s := newSession(t)
	t.Cleanup(func() { s.kubectl("delete", "nodes", "--all") })
	s.ok(install + "first")
	s.Register(t, testkube.NewNode("waiting", "first:NoSchedule"))
	freeze := s.file(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: freeze}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]}
  validations: [{expression: "false", message: nodes are frozen}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: freeze}
spec: {policyName: freeze, validationActions: [Deny]}`)
	frozen := func() bool {
		_, err := s.Client.CoreV1().Nodes().Patch(t.Context(), "waiting", types.MergePatchType,
			[]byte(`{"spec": {"unschedulable": true}}`), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
		return err != nil
	}
	s.kubectl("apply", "-f", freeze)
	t.Cleanup(func() { s.kubectl("delete", "--ignore-not-found", "-f", freeze) })
	testkube.Eventually(t, "nodes are frozen", frozen)
	s.exits(1, install+"second", "remove the taint first from node waiting")

	s.kubectl("delete", "-f", freeze)
	testkube.Eventually(t, "nodes can be changed", func() bool { return !frozen() })
	s.ok(install+"second", "nodes freed of the taint first: 1")
	if got := s.Taints(t, "waiting"); got != testkube.NotReady {
		t.Errorf("the node's taints are %q", got)
	}
}

func TestAdoptingAHelmReleaseWithoutItsTaintUntaints(t *testing.T) {
	s := newSession(t)
	t.Cleanup(func() { s.kubectl("delete", "nodes", "--all") })
	s.tool("helm", "install", "cni", "../../../deployments/charts/istio-cni", "-n", "istio-system", "--create-namespace", "--set", "startupTaint.enabled=true")
	s.Register(t, testkube.NewNode("new", "cni.istio.io/not-ready:NoSchedule"))
	s.ok("install -y --set profile=cni")
	s.has(false, "clusterrole/istio-cni-startup-taint", "validatingadmissionpolicy/istio-cni-startup-taint")
	if got := s.Taints(t, "new"); got != testkube.NotReady {
		t.Errorf("the node's taints are %q", got)
	}
}

func TestTheAgentIsConfinedBeforeItMayPatchNodes(t *testing.T) {
	out := newSession(t).ok("install --dry-run --set profile=cni --set values.cni.startupTaint.enabled=true")
	confined, granted := strings.Index(out, "ValidatingAdmissionPolicyBinding istio-cni-startup-taint"), strings.Index(out, "ClusterRoleBinding istio-cni-startup-taint")
	if confined < 0 || granted < confined {
		t.Errorf("the order is:\n%s", out)
	}
}
