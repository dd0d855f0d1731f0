//go:build soak

package soak

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

func (s *soak) strikeAgentOrAPIServer(t *testing.T, r turn) {
	switch roll := r.IntN(10); {
	case r.stage.killsAgent && (roll < 2 || r.number == 0) && s.mayKillAgent():
		s.killAgent(t, r)
	case roll < 7:
		s.rewritePrimary(t)
	case roll < 9:
		s.RotateToken(t, s.Agent(t))
		s.count(faultsSection, "tokens rotated", 1)
	default:
		s.pauseAPIServer(t, r)
	}
}

// killAgent often adds a second fault while the agent is away, since that is when they do harm. It does not
// wait for the next agent, so that the next fault can meet one that is starting.
func (s *soak) killAgent(t *testing.T, r turn) {
	agent := s.Agent(t)
	pid := s.PID(t, agent, "install-cni")
	back := s.agentAway.begin()
	s.Kill(t, pid)
	s.count(faultsSection, "agents killed", 1)
	switch r.IntN(4) {
	case 0:
		s.rewritePrimary(t)
	case 1:
		s.pauseAPIServer(t, r)
	}
	// A new pod has no back-off, which would soon reach minutes. The old pod's token dies with it.
	s.Delete(t, agent)
	go func() {
		defer back()
		for s.ctx.Err() == nil && !s.agentIsReady() {
			time.Sleep(250 * time.Millisecond)
		}
	}()
}

func (s *soak) agentIsReady() bool {
	pods, err := s.Client.CoreV1().Pods(testnode.Namespace).List(s.ctx, metav1.ListOptions{LabelSelector: "k8s-app=istio-cni-node"})
	return err == nil && slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].Ready
	})
}

func (s *soak) rewritePrimary(t *testing.T) {
	s.rewrites++
	if err := s.WritePrimary(s.lastWrite()); err != nil {
		t.Fatal(err)
	}
	s.count(faultsSection, "rewrites of the primary CNI's file", 1)
}

func (s *soak) lastWrite() string {
	if s.rewrites == 0 {
		return testnode.PrimaryConfig
	}
	return testnode.PrimaryRevision(s.rewrites)
}

// pauseAPIServer sometimes outlasts the plugin's lookup timeout.
func (s *soak) pauseAPIServer(t *testing.T, r turn) {
	defer s.apiPaused.begin()()
	resume := s.PauseAPIServer(t)
	time.Sleep(r.upTo(12 * time.Second))
	resume()
	s.count(faultsSection, "API server pauses", 1)
}

// restartZtunnel kills ztunnel, so that the node has none for a while, or rolls it, so that it has two.
func (s *soak) restartZtunnel(t *testing.T, r turn) {
	old := s.WaitForZtunnel(t)
	if r.number%2 == 0 {
		s.Kill(t, s.PID(t, old, "ztunnel"))
		s.Delete(t, old)
		s.count(faultsSection, "ztunnels killed", 1)
	} else {
		// This is what kubectl rollout restart does.
		s.Kubectl(t, "-n", testnode.Namespace, "patch", "daemonset/ztunnel", "-p",
			fmt.Sprintf(`{"spec":{"template":{"metadata":{"annotations":{"replaces":%q}}}}}`, old.UID))
		s.count(faultsSection, "ztunnels rolled", 1)
	}
	if s.WaitForZtunnel(t).UID == old.UID {
		t.Fatal("ztunnel's pod was not replaced")
	}
}
