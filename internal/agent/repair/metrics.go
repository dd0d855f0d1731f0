package repair

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

const (
	resultSuccess = "success"
	resultFail    = "fail"
	resultSkip    = "skip"
)

type metrics struct {
	repairs *prometheus.CounterVec
	pods    *prometheus.GaugeVec
}

func newMetrics(registry prometheus.Registerer, mode Mode) metrics {
	m := metrics{
		repairs: promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
			Name: "istio_cni_repair_pods_repaired_total", Help: "Attempts to cure a pod without capture, by mode and result.",
		}, []string{"type", "result"}),
		pods: promauto.With(registry).NewGaugeVec(prometheus.GaugeOpts{
			Name: "istio_cni_mesh_pods", Help: "The node's pods that the plugin should capture, by whether they are.",
		}, []string{"state"}),
	}
	if mode != Observe {
		m.repairs.WithLabelValues(string(mode), resultSuccess)
		m.repairs.WithLabelValues(string(mode), resultFail)
	}
	return m
}

func (m metrics) count(mode Mode, result string) {
	m.repairs.WithLabelValues(string(mode), result).Inc()
}

func (m metrics) publish(counts map[State]int) {
	for _, state := range []State{Captured, Uncaptured, Unknown} {
		m.pods.WithLabelValues(string(state)).Set(float64(counts[state]))
	}
}
