package agentapi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/mesh"
)

const (
	// podTimeout leaves the agent time to ask the API server for a pod that is not yet in its cache.
	podTimeout = time.Second
	// reportTimeout is the longest that a stuck agent can delay a pod that needed no lookup.
	reportTimeout = 250 * time.Millisecond
	// locateTimeout is long because the agent scans /proc, and no pod's start waits for the answer.
	locateTimeout = 15 * time.Second
)

var errNoPod = errors.New("the node agent's answer has no pod")

// Client talks to the agent over one connection, and is meant to last for one ADD or one command. Once a
// request has gone unanswered, every later one but Enrol fails at once, so a stuck agent costs one timeout
// and not one for each request. A Client is not safe for concurrent use.
type Client struct {
	path    string
	conn    *net.UnixConn
	answers *json.Decoder
	// broken is the error of the request that went unanswered, if one did.
	broken     error
	lastAnswer time.Time
}

// NewClient returns a client for the agent that owns runDir. It connects on first use.
func NewClient(runDir string) *Client {
	return &Client{path: filepath.Join(runDir, SocketFile)}
}

// Close releases the connection.
func (c *Client) Close() {
	if c.conn != nil {
		c.conn.Close()
	}
}

// Pod asks for a pod on the agent's node.
func (c *Client) Pod(ref PodRef) (mesh.Pod, error) {
	resp, err := c.call(request{Pod: &ref}, podTimeout)
	if err != nil || resp.Pod == nil {
		return mesh.Pod{}, cmp.Or(err, errNoPod)
	}
	return *resp.Pod, nil
}

// Namespace asks for the exclusions of a pod's Namespace. An agent of an earlier release, or one that does not watch them, fails.
func (c *Client) Namespace(ref PodRef) (mesh.Namespace, error) {
	resp, err := c.call(request{Namespace: &ref}, podTimeout)
	if err != nil {
		return mesh.Namespace{}, err
	}
	if resp.Namespace == nil {
		return mesh.Namespace{}, errors.New("the node agent's answer has no namespace")
	}
	return *resp.Namespace, nil
}

// Locate asks for a pod and its network namespace.
func (c *Client) Locate(ref PodRef) (Located, error) {
	var resp response
	if err := c.callFor(&resp, request{Locate: &ref}, locateTimeout); err != nil || resp.Pod == nil {
		return Located{}, cmp.Or(err, errNoPod)
	}
	return Located{Pod: *resp.Pod, Netns: resp.Netns, Exclusions: resp.Exclusions, Ambient: resp.Ambient}, nil
}

// Report tells the agent about an ADD. It waits for an acknowledgement, so that the caller can log the
// report elsewhere if none comes. If the agent answered a moment ago, it is evidently alive, and Report
// saves the ADD that wait.
func (c *Client) Report(r Report) error {
	if c.broken == nil && time.Since(c.lastAnswer) < reportTimeout {
		return c.send(request{Report: &r}, time.Now().Add(reportTimeout))
	}
	_, err := c.call(request{Report: &r}, reportTimeout)
	return err
}

// call makes one of the plugin's requests.
func (c *Client) call(req request, timeout time.Duration) (resp pluginResponse, err error) {
	err = c.callFor(&resp, req, timeout)
	return resp, err
}

// anyResponse is a *response or a *pluginResponse.
type anyResponse interface{ problem() string }

func (c *Client) callFor(resp anyResponse, req request, timeout time.Duration) error {
	if c.broken == nil {
		c.broken = c.exchange(req, resp, time.Now().Add(timeout))
	}
	if c.broken != nil {
		return fmt.Errorf("the node agent does not answer: %w", c.broken)
	}
	c.lastAnswer = time.Now()
	if resp.problem() != "" {
		return errors.New(resp.problem())
	}
	return nil
}

func (c *Client) exchange(req request, resp anyResponse, deadline time.Time) error {
	if err := c.send(req, deadline); err != nil {
		return err
	}
	return c.answers.Decode(resp)
}

func (c *Client) send(req request, deadline time.Time) error {
	if c.conn == nil {
		// Connecting to a Unix socket never blocks: a full backlog is an error.
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: c.path})
		if err != nil {
			return err
		}
		c.conn, c.answers = conn, json.NewDecoder(conn)
	}
	if err := c.conn.SetDeadline(deadline); err != nil {
		return err
	}
	line, err := json.Marshal(req)
	if err != nil {
		return err
	}
	line = append(line, '\n')
	if req.Enrol != nil {
		// The descriptor goes with the first bytes, which need not be all of them.
		sent, _, err := c.conn.WriteMsgUnix(line, unix.UnixRights(int(req.Enrol.Netns.Fd())), nil)
		if err != nil || sent == len(line) {
			return err
		}
		line = line[sent:]
	}
	_, err = c.conn.Write(line)
	return err
}
