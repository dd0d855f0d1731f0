//go:build e2e

package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

func TestImageServesAsIstioInitOnEveryBackend(t *testing.T) {
	n := newNode(t)
	backends := map[string]struct{ flag, list, want string }{
		"nft":      {"--force-iptables-binary=nft", "iptables-nft-save", "ISTIO_OUTPUT"},
		"legacy":   {"--force-iptables-binary=legacy", "iptables-legacy-save", "ISTIO_OUTPUT"},
		"nftables": {"--native-nftables", "nft list tables", "istio-proxy-nat"},
	}
	var specs []*corev1.Pod
	for name, backend := range backends {
		pod := testnode.WithProxyEnv(testnode.InitPod(name), "ISTIO_DUAL_STACK", "true")
		init := &pod.Spec.InitContainers[0]
		init.Args = append(init.Args, backend.flag)
		// The kubelet may run an init container again, which reads the rules back.
		again := *init
		again.Name = "istio-init-again"
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, again)
		specs = append(specs, pod)
	}
	for name, pod := range startAll(t, n, specs...) {
		n.ExpectCaptured(t, pod, testnode.IPv4, testnode.IPv6)
		if rules := n.InNetns(t, pod, strings.Fields(backends[name].list)...).Must(t); !strings.Contains(rules, backends[name].want) {
			t.Errorf("%s: %s gives:\n%s", name, backends[name].list, rules)
		}
	}
}

func TestValidationHoldsAPodThatIsNotCaptured(t *testing.T) {
	n := newNode(t)
	pod := testnode.MeshPod("held")
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod = n.WaitFor(t, n.Create(t, pod), "to fail", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	if code := pod.Status.InitContainerStatuses[0].State.Terminated.ExitCode; code != 126 {
		t.Errorf("istio-validation exited with %d, want 126", code)
	}
}
