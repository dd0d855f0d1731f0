package testkube

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// Proxy stands in front of a Server. It records what its clients ask, and can cause the faults that a
// real API server does not have on demand. Clients still present their own tokens.
type Proxy struct {
	// URL is https://127.0.0.1:PORT, and CA is the PEM that verifies it.
	URL string
	CA  []byte

	forward http.Handler

	mu       sync.Mutex
	requests []Request
	fault    Fault
	cuts     []context.CancelFunc
}

// Request is one that reached the proxy.
type Request struct {
	Method, Path string
	Query        url.Values
}

// IsWatch reports whether a request opens a watch.
func IsWatch(query url.Values) bool { return query.Get("watch") == "true" }

// Fault either answers a request in the server's place and returns true, or returns false to let it through.
type Fault func(w http.ResponseWriter, r *http.Request) (answered bool)

// Proxy runs a proxy until the test ends.
func (s *Server) Proxy(t testing.TB) *Proxy {
	t.Helper()
	target, err := url.Parse(s.URL)
	if err != nil {
		t.Fatal(err)
	}
	quiet := log.New(io.Discard, "", 0) // clients cut their watches short, and some distrust the certificate
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.ErrorLog = quiet
	forward.Transport, err = rest.TransportFor(rest.AnonymousClientConfig(s.Config))
	if err != nil {
		t.Fatal(err)
	}
	p := &Proxy{forward: forward}
	front := httptest.NewUnstartedServer(http.HandlerFunc(p.serve))
	front.EnableHTTP2, front.Config.ErrorLog = true, quiet
	front.StartTLS()
	t.Cleanup(func() {
		front.CloseClientConnections()
		front.Close()
	})
	p.URL, p.CA = front.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})
	return p
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	ctx, cut := context.WithCancel(r.Context())
	defer cut()
	r = r.WithContext(ctx)
	p.mu.Lock()
	p.requests = append(p.requests, Request{r.Method, r.URL.Path, r.URL.Query()})
	if IsWatch(r.URL.Query()) {
		p.cuts = append(p.cuts, cut)
	}
	fault := p.fault
	p.mu.Unlock()
	if fault == nil || !fault(w, r) {
		p.forward.ServeHTTP(w, r)
	}
}

// Requests returns those received so far, in order.
func (p *Proxy) Requests() []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.requests)
}

// SetFault applies a fault to the requests that follow. nil ends it.
func (p *Proxy) SetFault(fault Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = fault
}

// CutWatches breaks off the watches that are open.
func (p *Proxy) CutWatches() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, cut := range p.cuts {
		cut()
	}
	p.cuts = nil
}

// ForceList expires the next watch, which makes its client list again, and leaves other requests to fault.
func ForceList(fault Fault) Fault {
	var expired atomic.Bool
	return func(w http.ResponseWriter, r *http.Request) bool {
		if IsWatch(r.URL.Query()) && !expired.Swap(true) {
			ExpireWatch(w)
			return true
		}
		return fault(w, r)
	}
}

// ExpireWatch answers a watch as the server does when the resource version is too old: the watch
// opens, and its only event is an error with code 410.
func ExpireWatch(w http.ResponseWriter) {
	status := apierrors.NewResourceExpired("too old resource version").Status()
	status.Kind, status.APIVersion = "Status", "v1"
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(struct { // the client reports a lost answer
		Type   string        `json:"type"`
		Object metav1.Status `json:"object"`
	}{"ERROR", status})
}
