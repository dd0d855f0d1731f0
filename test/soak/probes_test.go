//go:build soak

package soak

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// probeCount is how a pod's readiness probes have ended. Start-up probes are left out, since they fail until
// the application listens.
type probeCount struct{ passed, failed int }

// readProbes returns the kubelet's own counts, by pod name. Events would miss failures, since the kubelet
// drops them under load. It asks the kubelet directly, so that it works while the API server is paused.
func (s *soak) readProbes(t *testing.T) (counts map[string]probeCount) {
	t.Helper()
	testnode.Eventually(t, "the kubelet's counts of probes", func() (err error) {
		counts, err = s.fetchProbes()
		return err
	})
	return counts
}

func kubeletClient(t *testing.T, n *testnode.Node) *http.Client {
	client, err := rest.HTTPClientFor(n.Config)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func (s *soak) fetchProbes() (map[string]probeCount, error) {
	response, err := s.kubelet.Get("https://" + net.JoinHostPort(testnode.IP4, "10250") + "/metrics/probes")
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the kubelet answered %s", response.Status)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil {
		return nil, err
	}
	counts := map[string]probeCount{}
	for _, sample := range families["prober_probe_total"].GetMetric() {
		labels := map[string]string{}
		for _, label := range sample.GetLabel() {
			labels[label.GetName()] = label.GetValue()
		}
		if labels["probe_type"] != "Readiness" {
			continue
		}
		count, value := counts[labels["pod"]], int(sample.GetCounter().GetValue())
		if labels["result"] == "successful" {
			count.passed += value
		} else {
			count.failed += value
		}
		counts[labels["pod"]] = count
	}
	return counts, nil
}

// readProbesOnceSettled waits until each resident has passed one more probe. The kubelet probes a container
// once at a time, so by then every probe that was under way has been counted.
func (s *soak) readProbesOnceSettled(t *testing.T) (now map[string]probeCount) {
	t.Helper()
	before := s.readProbes(t)
	testnode.Eventually(t, "each resident to pass a probe", func() (err error) {
		if now, err = s.fetchProbes(); err != nil {
			return err
		}
		for _, pod := range s.residents.probed() {
			if now[pod.Name].passed <= before[pod.Name].passed {
				return fmt.Errorf("pod %s has %+v", pod.Name, now[pod.Name])
			}
		}
		return nil
	})
	return now
}

func (s *soak) judgeResidentsProbes(t *testing.T) {
	counts := s.readProbesOnceSettled(t)
	inFlushes := 0
	for _, pod := range s.residents.probed() {
		count := counts[pod.Name]
		s.count(evidenceSection, "kubelet probes of running pods", count.passed+count.failed)
		inFlushes += pod.failedInFlushes
		for i := range count.failed - pod.failedInFlushes {
			s.broke(probeFailed, "%s (%d)", pod.Name, i+1)
		}
	}
	s.count(flushesSection, "probes of running pods that failed during a flush of the node", inFlushes)
}

// judgeNewPodsProbes takes a ready ambient pod. A start-up probe that went through ztunnel shows in its source.
func (s *soak) judgeNewPodsProbes(t *testing.T, pod *corev1.Pod, created time.Time) {
	sources, count := s.ProbeSources(t, pod), s.readProbes(t)[pod.Name]
	switch {
	case slices.Equal(sources, probeSources[:1]) && count.failed == 0:
	case s.nodeFlushed.during(created, time.Now()) > 0:
		s.count(flushesSection, "new pods that failed a probe during a flush of the node", 1)
	default:
		s.broke(probeFailed, "%s, with %+v from %v", pod.Name, count, sources)
	}
}
