package agent

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// httpServer is a part that serves one port.
type httpServer struct {
	listener net.Listener
	handler  http.Handler
}

func (s httpServer) Run(ctx context.Context) error {
	server := &http.Server{Handler: s.handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	_ = server.Serve(s.listener) // it retries a failed accept, and ends only by Close
	return nil
}

// listenHTTP opens the endpoints' ports and returns their servers. Only health is worth failing for.
func listenHTTP(s settings, health *health, metrics *metrics, log *slog.Logger) ([]part, error) {
	var servers []part
	listen := func(host string, port int, handler http.Handler) error {
		if port <= 0 {
			return nil
		}
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		if err == nil {
			servers = append(servers, httpServer{listener, handler})
		}
		return err
	}

	probes := http.NewServeMux()
	probes.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "alive") })
	probes.HandleFunc("/readyz", health.serveReady)
	if err := listen("", s.healthPort, probes); err != nil {
		return nil, remedy.Wrap(fmt.Errorf("serve /readyz: %w", err), "choose another --health-port")
	}

	scrapes := http.NewServeMux()
	// A compressor would take more memory than the whole pod cache.
	scrapes.Handle("/metrics", promhttp.HandlerFor(metrics.registry, promhttp.HandlerOpts{DisableCompression: true}))
	if err := listen("", s.metricsPort, scrapes); err != nil {
		log.Warn("there will be no metrics; choose another --monitoring-port", "error", err)
	}

	profiles := http.NewServeMux()
	profiles.HandleFunc("/debug/pprof/", pprof.Index)
	profiles.HandleFunc("/debug/pprof/profile", pprof.Profile)
	profiles.HandleFunc("/debug/pprof/trace", pprof.Trace)
	if err := listen(strings.TrimPrefix(s.debugAddress, "*"), s.debugPort, profiles); err != nil {
		log.Warn("there will be no profiles; choose another --ctrlz_port", "error", err)
	}
	return servers, nil
}
