// Package kubeclient makes the few requests that the node agent needs of the API server, decoding
// straight into the caller's own small types. client-go's types and caches alone would take most of
// the memory that the agent is allowed on every node.
package kubeclient

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/mesh-capture/istio-cni/internal/version"
)

const requestTimeout = 10 * time.Second

// Credential is a way to reach the API server.
type Credential struct {
	Server, Token string
	// CA is PEM. Insecure trusts any server instead.
	CA       []byte
	Insecure bool
}

// Client is safe for concurrent use.
type Client struct {
	credential func() (Credential, error)

	mu        sync.Mutex
	ca        []byte
	transport *http.Transport
}

// New returns a client that asks for its credential before each request, so it follows a rotated token or CA.
func New(credential func() (Credential, error)) *Client { return &Client{credential: credential} }

// Path joins a collection such as /api/v1/pods from its parts. namespace may be empty.
func Path(group, namespace string, parts ...string) string {
	if namespace != "" {
		group += "/namespaces/" + url.PathEscape(namespace)
	}
	for _, part := range parts {
		group += "/" + url.PathEscape(part)
	}
	return group
}

// The groups that Path takes.
const (
	Core = "/api/v1"
	Apps = "/apis/apps/v1"
)

// StatusError is the API server's refusal.
type StatusError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("the API server answered %d: %s", e.Code, e.Message)
}

// Code is the HTTP status of a refusal, and 0 for any other error.
func Code(err error) int {
	if status, ok := errors.AsType[*StatusError](err); ok {
		return status.Code
	}
	return 0
}

// Get decodes one object into out.
func (c *Client) Get(ctx context.Context, path string, out any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := c.open(ctx, http.MethodGet, path, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	return json.NewDecoder(body).Decode(out)
}

// Send makes a POST, a DELETE or a merge PATCH with a JSON body.
func (c *Client) Send(ctx context.Context, method, path string, object any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	payload, err := json.Marshal(object)
	if err != nil {
		return err
	}
	body, err := c.open(ctx, method, path, payload)
	if err != nil {
		return err
	}
	return body.Close()
}

func (c *Client) open(ctx context.Context, method, path string, payload []byte) (io.ReadCloser, error) {
	credential, err := c.credential()
	if err != nil {
		return nil, err
	}
	transport, err := c.transportFor(credential)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, method, credential.Server+path, bytes.NewReader(payload))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+credential.Token)
	request.Header.Set("User-Agent", "install-cni/"+version.Version)
	request.Header.Set("Accept", "application/json")
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("the API server at %s does not answer: %w", credential.Server, err)
	}
	if response.StatusCode/100 == 2 {
		return response.Body, nil
	}
	defer response.Body.Close()
	status := &StatusError{Message: http.StatusText(response.StatusCode)}
	_ = json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(status) // a proxy's page has no message
	status.Code = response.StatusCode
	return nil, status
}

func (c *Client) transportFor(credential Credential) (*http.Transport, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.transport != nil && bytes.Equal(c.ca, credential.CA) {
		return c.transport, nil
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(credential.CA) && !credential.Insecure {
		return nil, errors.New("the API server's CA holds no PEM certificate; check --kube-ca-file")
	}
	c.ca, c.transport = credential.CA, &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: requestTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{RootCAs: roots, InsecureSkipVerify: credential.Insecure, MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: requestTimeout,
		IdleConnTimeout:     time.Minute,
		DisableCompression:  true,
		ForceAttemptHTTP2:   true,
		// Pings find a dead connection under a quiet watch. The small window keeps a long list on the server until it is read.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second, PingTimeout: 15 * time.Second, MaxReceiveBufferPerStream: 256 << 10},
	}
	return c.transport, nil
}
