package agent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// serveHTTP starts the endpoints. Only health is worth failing for.
func (a *agent) serveHTTP(ctx context.Context, tasks *sync.WaitGroup) error {
	serve := func(host string, port int, handler http.Handler) error {
		if port <= 0 {
			return nil
		}
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		if err != nil {
			return err
		}
		server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
		context.AfterFunc(ctx, func() { server.Close() })
		tasks.Go(func() { _ = server.Serve(listener) }) // it ends only by Close
		return nil
	}

	health := http.NewServeMux()
	health.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "alive") })
	health.HandleFunc("/readyz", a.health.serveReady)
	if err := serve("", a.healthPort, health); err != nil {
		return fmt.Errorf("serve /readyz: %w; choose another --health-port", err)
	}

	metrics := http.NewServeMux()
	// A compressor would take more memory than the whole pod cache.
	metrics.Handle("/metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{DisableCompression: true}))
	if err := serve("", a.metricsPort, metrics); err != nil {
		a.log.Warn("there will be no metrics; choose another --monitoring-port", "error", err)
	}

	debug := http.NewServeMux()
	debug.HandleFunc("/debug/pprof/", pprof.Index)
	debug.HandleFunc("/debug/pprof/profile", pprof.Profile)
	debug.HandleFunc("/debug/pprof/trace", pprof.Trace)
	if err := serve(strings.TrimPrefix(a.debugAddress, "*"), a.debugPort, debug); err != nil {
		a.log.Warn("there will be no profiles; choose another --ctrlz_port", "error", err)
	}
	return nil
}
