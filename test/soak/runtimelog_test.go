//go:build soak

package soak

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

var (
	// sandboxLine matches the start and the end of an attempt, as containerd 1 and 2 write them.
	sandboxLine = regexp.MustCompile(`^time="([^"]+)".* msg="RunPodSandbox for (?:&PodSandboxMetadata\{Name:|name:\\")([a-z0-9-]+)`)
	failedAdd   = regexp.MustCompile(` failed.*failed to setup network`)
	failedDel   = regexp.MustCompile(`level=error.*istio-cni.* failed \(delete\)`)
)

// A refusal is an ADD that failed.
type refusal struct {
	pod, line string
	span
}

// runtimeFailures reads containerd's log, since Events are dropped under load. It returns the line of each DEL that failed.
func (s *soak) runtimeFailures(t *testing.T) (adds []refusal, dels []string) {
	log, err := os.ReadFile(filepath.Join(s.Dir, "log/containerd.log"))
	if err != nil {
		t.Fatal(err)
	}
	previous := map[string]time.Time{}
	for line := range strings.Lines(string(log)) {
		if match := sandboxLine.FindStringSubmatch(line); match != nil {
			at, err := time.Parse(time.RFC3339Nano, match[1])
			if err != nil {
				t.Fatal(err)
			}
			pod := match[2]
			if failedAdd.MatchString(line) {
				adds = append(adds, refusal{pod, line, span{previous[pod], at}})
			}
			previous[pod] = at
		}
		if failedDel.MatchString(line) {
			dels = append(dels, line)
		}
	}
	return adds, dels
}

// judgeRuntimeLog counts apart the refusals of pods outside the mesh that had nobody to ask. With ambient mode on,
// labels decide, and only the agent and the API server know them. The API server is no help while it is paused, or
// between the deletion of an agent's pod, which ends the plugin's token, and the next agent's start.
// The agent's own pod needs neither.
func (s *soak) judgeRuntimeLog(t *testing.T) {
	adds, dels := s.runtimeFailures(t)
	var mesh, whilePaused, withDeadToken int
	for _, add := range adds {
		lackedAgent := s.ambient && !strings.HasPrefix(add.pod, netconf.AgentPodPrefix) && s.agentAway.during(add.begin, add.end) > 0
		switch {
		case add.pod == canary:
		case kindOf(add.pod).needsPlugin():
			mesh++
		case lackedAgent && strings.Contains(add.line, "401 Unauthorized"):
			withDeadToken++
		case lackedAgent && s.apiPaused.during(add.begin, add.end) > 0:
			whilePaused++
		default:
			s.broke(otherRefused, "%s", add.line)
		}
	}
	s.count(effectsSection, "mesh ADDs refused, and retried", mesh)
	if s.ambient {
		s.count(effectsSection, "other ADDs refused with no agent and the API server paused, and retried", whilePaused)
		s.count(effectsSection, "other ADDs refused with no agent and its token dead, and retried", withDeadToken)
	}
	for _, line := range dels {
		s.broke(deleteFailed, "%s", line)
	}
}

const canary = "canary"

// proveRefusalsShow has a pod refused on purpose, so that a count of 0 is not down to a changed log format.
func (s *soak) proveRefusalsShow(t *testing.T) {
	pod := testnode.SidecarPod(canary)
	pod.Annotations["traffic.sidecar.istio.io/excludeInboundPorts"] = "not a port"
	pod = s.Create(t, pod)
	testnode.Eventually(t, "a refusal in containerd's log", func() error {
		refused, _ := s.runtimeFailures(t)
		if !slices.ContainsFunc(refused, func(r refusal) bool { return r.pod == canary && !r.begin.IsZero() }) {
			return fmt.Errorf("it has %v", refused)
		}
		return nil
	})
	s.Delete(t, pod)
}
