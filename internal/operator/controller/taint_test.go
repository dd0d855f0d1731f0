package controller

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestTheStartupTaintFollowsTheResource(t *testing.T) {
	server := testkube.Start(t, testkube.MutatingPolicies())
	w := newWorldOn(t, server, nil)
	w.RunWorkloads(t)
	w.installCRD()
	w.start(Settings{})
	// The k8s block places the agent after the chart has rendered, and replaces its tolerations.
	apply := func(key string) {
		w.apply("mesh", `{profile: cni, values: {cni: {nodeSelector: {pool: old}, startupTaint: {enabled: true, key: `+key+`}}},
  components: {cni: {k8s: {nodeSelector: {pool: mesh}, tolerations: [{key: gpu, operator: Exists}]}}}}`)
		w.awaitStatus("mesh", api.StateHealthy, "")
	}
	node := func(name, pool string, taints ...string) *corev1.Node {
		node := testkube.NewNode(name, taints...)
		node.Labels["pool"] = pool
		return node
	}
	expect := func(what, got, want string) {
		t.Helper()
		if got != want {
			t.Errorf("%s: got %q, want %q", what, got, want)
		}
	}

	apply("first")
	expect("the agent's tolerations", w.get(agentSet, ".spec.template.spec.tolerations[*].key"), "gpu first")
	testkube.Eventually(t, "new nodes are tainted", func() bool { return w.TryRegister(t, node("a", "mesh")) != testkube.NotReady })
	expect("a node of another pool", w.TryRegister(t, node("a", "old")), testkube.NotReady)
	expect("a node that repels the agent", w.TryRegister(t, node("a", "mesh", "db:NoSchedule")), "db:NoSchedule "+testkube.NotReady)
	expect("a node that gets the agent", w.Register(t, node("a", "mesh", "gpu:NoSchedule")), "gpu:NoSchedule "+testkube.NotReady+" first:NoSchedule")

	apply("second")
	expect("that node, once the key has changed", w.Taints(t, "a"), "gpu:NoSchedule "+testkube.NotReady)
	expect("a node from after", w.Register(t, node("b", "mesh")), testkube.NotReady+" second:NoSchedule")

	const policy = "mutatingadmissionpolicybinding/istio-cni-startup-taint"
	w.kubectl("delete", "--wait=false", policy)
	testkube.Eventually(t, "the policy is restored", func() bool { return w.exists(policy) })

	w.kubectl("delete", "iop/mesh", "--timeout=2m")
	expect("that node, once the resource is deleted", w.Taints(t, "b"), testkube.NotReady)
	expect("the policies that are left", w.kubectl("get", "-o", "name", "mutatingadmissionpolicies,mutatingadmissionpolicybindings,validatingadmissionpolicies,validatingadmissionpolicybindings"), "")
}
