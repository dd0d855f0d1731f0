package kube

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// Credential is how the agent and the API server recognise each other.
type Credential struct {
	Token string
	// CA is PEM. Insecure trusts any server instead.
	CA       []byte
	Insecure bool
}

// authTransport reads the credential anew for each request, which is cheap because the agent makes so
// few. client-go's own transport follows rotation too, but it cannot be built while the token or the
// CA is missing, and it keeps using an old token for up to a minute and an old CA for up to five.
type authTransport struct {
	server     string
	credential func() (Credential, error)

	mu sync.Mutex
	// pool holds the connections that were verified with ca.
	pool *http.Transport
	ca   []byte
}

func (t *authTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	credential, err := t.credential()
	if err != nil {
		return nil, err
	}
	pool, err := t.poolFor(credential)
	if err != nil {
		return nil, err
	}
	request = request.Clone(request.Context())
	request.Header.Set("Authorization", "Bearer "+credential.Token)
	request.Header.Set("User-Agent", "install-cni/"+version.Version)
	response, err := pool.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("the API server at %s does not answer: %w", t.server, err)
	}
	return response, nil
}

// poolFor starts a new pool when the CA has changed. Watches that are open in the old one run on.
func (t *authTransport) poolFor(credential Credential) (*http.Transport, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pool != nil && bytes.Equal(t.ca, credential.CA) {
		return t.pool, nil
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(credential.CA) && !credential.Insecure {
		return nil, remedy.New("the API server's CA holds no PEM certificate", "check --kube-ca-file")
	}
	t.ca = credential.CA
	t.pool = &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: requestTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{RootCAs: roots, InsecureSkipVerify: credential.Insecure, MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: requestTimeout,
		IdleConnTimeout:     time.Minute,
		DisableCompression:  true,
		ForceAttemptHTTP2:   true,
		HTTP2: &http.HTTP2Config{
			// Pings find a dead connection under a quiet watch.
			SendPingTimeout: 30 * time.Second,
			PingTimeout:     15 * time.Second,
			// A small window keeps a long list on the server until it is read. The default buffers 4 MB.
			MaxReceiveBufferPerStream: 256 << 10,
		},
	}
	return t.pool, nil
}
