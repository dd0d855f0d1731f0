//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// TestMoveByOtherRoutes has the cases that turn on what Istio's own programs do.
func TestMoveByOtherRoutes(t *testing.T) {
	t.Parallel()
	if !withRealIstio() {
		t.Skip("the stand-in for Istio's CNI cannot play these routes; set ISTIO_CNI_TEST_ISTIO to a folder with Istio's install-cni and istio-cni")
	}
	const withSurge = "updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}\n"
	for _, tc := range []struct {
		name    string
		runtime testnode.Runtime
		ambient bool
		values  string
	}{
		{"back-with-a-surge-sidecar-1", testnode.Containerd1, false, withSurge},
		{"back-with-a-surge-sidecar-2", testnode.Containerd2, false, withSurge},
		{"back-with-a-surge-ambient-1", testnode.Containerd1, true, withSurge},
		{"back-with-a-surge-ambient-2", testnode.Containerd2, true, withSurge},
		// As up to Istio 1.24, its agent then removes its entry in ambient mode too.
		{"no-safe-upgrade", testnode.Containerd1, true, "env: {AMBIENT_DISABLE_SAFE_UPGRADE: 'true'}\n"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			n := newNodeOn(t, tc.runtime)
			m := newMove(t, tc.ambient, n)
			m.values += tc.values
			m.installIstio(t)
			m.begin(t)
			defer m.jobs.stop()
			m.write(t, "values.yaml", m.values)
			m.to(t, m.ours, "the rollout", func() { m.follow(t, "Roll out") }, n)
			m.to(t, m.istio, "the way back", func() { m.follow(t, "Go back") }, n)
			m.end(t, func() { n.Uninstall(t) })
		})
	}
	t.Run("back-from-the-canary", testMoveBackFromTheCanary)
	t.Run("the-image-first", testMoveTheImageFirst)
	if os.Getenv("ISTIO_CNI_TEST_ISTIOCTL") != "" {
		t.Run("istioctl", testMoveFromIstioctl)
	}
}

func testMoveBackFromTheCanary(t *testing.T) {
	n := newNodeOn(t, testnode.Containerd2)
	m := newMove(t, true, n, n.Join(t, testnode.Registration{}))
	m.installIstio(t)
	m.begin(t)
	defer m.jobs.stop()
	m.follow(t, "Prepare")
	m.to(t, m.ours, "the canary", func() { m.follow(t, "Try it on one node") }, m.watched)

	// Istio's agent on the other node starts again with this chart's ConfigMap and RBAC.
	other := n.Agent(t)
	m.to(t, m.istio, "a restart of Istio's agent", func() {
		n.Run(t, "kill", n.PID(t, other, "install-cni"))
		n.WaitFor(t, other, "to restart", func(now *corev1.Pod) bool { return now.Status.ContainerStatuses[0].RestartCount > 0 })
	}, n)

	m.to(t, m.istio, "the way back", func() { m.follow(t, "Go back") }, m.nodes...)
	if n.Agent(t).UID != other.UID {
		t.Error("the way back has replaced an agent that had never moved")
	}
	m.end(t, func() { n.Uninstall(t) })
}

func testMoveTheImageFirst(t *testing.T) {
	n := newNode(t)
	m := newMove(t, true, n)
	m.installIstio(t)
	m.begin(t)
	defer m.jobs.stop()
	m.to(t, m.ours, "our image under Istio's chart", func() {
		m.installIstio(t, "--set", "image="+testnode.CNIImage)
		n.WaitForAgent(t)
	}, n)
	m.to(t, m.ours, "our chart", func() { n.Install(t, "profile=ambient") }, n)
	expectNoFailedProbe(t, n, m.residents...)
	m.to(t, m.istio, "the way back", func() { m.follow(t, "Go back") }, n)
	m.end(t, func() { n.Uninstall(t) })
}

func testMoveFromIstioctl(t *testing.T) {
	n := newNodeOn(t, testnode.Containerd2)
	m := newMove(t, false, n)
	m.write(t, "values.yaml", m.values)
	m.write(t, "mesh.yaml", `apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
spec:
  profile: empty
  components: {base: {enabled: true}, cni: {enabled: true}}
  values: {cni: {image: `+istioImage+`}}
`)
	istioctl := os.Getenv("ISTIO_CNI_TEST_ISTIOCTL")
	n.Run(t, istioctl, "install", "-y", "-f", filepath.Join(m.dir, "mesh.yaml"))
	m.begin(t)
	defer m.jobs.stop()
	m.to(t, m.ours, "the rollout", func() { m.followBlock(t, "istioctl", 0) }, n)

	agent := n.Agent(t)
	m.to(t, m.ours, "an install without Istio's CNI", func() { m.followBlock(t, "istioctl", 1) }, n)
	if n.WaitForAgent(t).UID != agent.UID {
		t.Error("istioctl has replaced our agent")
	}

	m.to(t, m.istio, "the way back", func() { m.followBlock(t, "istioctl", 2) }, n)
	m.end(t, func() { n.Run(t, istioctl, "uninstall", "--purge", "-y") })
}
