package controller

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/mesh-capture/istio-cni/internal/version"
)

// The names are those of Istio's controller, so that dashboards and alerts carry over.
const metricPrefix = "istio_install_operator_"

var (
	factory = promauto.With(metrics.Registry)

	requests         = counter("reconcile_request", "Reconciles begun.")
	getErrors        = counter("get_cr_error", "Failures to read a resource.")
	mergeFailures    = counter("cr_merge_failure", "Failures to merge a resource with its profile.")
	validationErrors = counter("cr_validation_error", "Resources that failed validation.")
	deletions        = counter("cr_deletion", "Resources whose deletion was completed.")
	renders          = counter("render_manifest", "Renderings begun.")
	renderErrors     = counter("manifest_render_error", "Renderings that failed.")
	applyErrors      = counter("manifest_patch_error", "Applies that failed or were not ready in time.")
	cacheFlushes     = counter("cache_flush", "Renderings dropped because their resource changed.")
	createdObjects   = counter("resource_creation", "Objects created.")
	updatedObjects   = counter("resource_update", "Objects changed or adopted.")
	prunedObjects    = counter("resource_prune", "Objects deleted because the output no longer has them.")
	deletedObjects   = counter("resource_deletion", "Objects deleted with their resource.")

	ownedObjects = factory.NewGaugeVec(prometheus.GaugeOpts{Name: metricPrefix + "owned_resource_total", Help: "Objects of each healthy resource."}, []string{"namespace", "name"})

	_ = factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: metricPrefix + "version", Help: "Always 1; the label is the controller's version.",
		ConstLabels: prometheus.Labels{"version": version.Version},
	}, func() float64 { return 1 })
)

func counter(name, help string) prometheus.Counter {
	return factory.NewCounter(prometheus.CounterOpts{Name: metricPrefix + name + "_total", Help: help})
}
