// Package testagent runs the real install-cni for tests and benchmarks, on directories that stand for a
// node's and against a real API server.
package testagent

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// Primary is the primary CNI's file, 10-primary.conflist, before any agent has run.
const Primary = `{"cniVersion":"1.0.0","name":"primary","plugins":[{"type":"ptp"}]}`

// Node is one node's files and its agent's account. Name is also the namespace of that account, and for the test's pods.
type Node struct {
	Name   string
	Server *testkube.Server
	// Dir holds image, bin, net.d, run and account.
	Dir string
	// Mounts, if set, is the file of the mount namespace in which install-cni runs.
	Mounts string

	t testing.TB
	// serverURL is the Server's, or its proxy's.
	serverURL  string
	extraRules []rbacv1.PolicyRule
	extraRole  string
}

var nodes atomic.Int32

// NewNode makes a node whose agent may read pods and nodes, create Events, and do whatever extra allows.
func NewNode(t testing.TB, server *testkube.Server, extra ...rbacv1.PolicyRule) *Node {
	t.Helper()
	// The test's own folder could be too long a path for a socket.
	dir, err := os.MkdirTemp("", "agent")
	n := &Node{Name: fmt.Sprint("node", nodes.Add(1)), Server: server, Dir: dir, t: t, serverURL: server.URL, extraRules: extra}
	n.Must(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	n.Write("image/istio-cni", "#!/bin/sh\necho a plugin\n")
	n.Write("bin/ptp", "")
	n.Write("net.d/10-primary.conflist", Primary)
	n.Write("account/ca.crt", string(server.CA))
	n.Write("account/token", server.Token(t, n.Name, account))
	n.Grant(Rule("", "pods", "get", "list", "watch"), Rule("", "nodes", "get"), Rule("", "events", "create"))
	if len(extra) > 0 {
		n.extraRole = n.Grant(extra...)
	}
	return n
}

// Must fails the test on an error.
func (n *Node) Must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

// Path is that of a file under Dir.
func (n *Node) Path(name string) string { return filepath.Join(n.Dir, name) }

// Write writes a file under Dir.
func (n *Node) Write(name, text string) {
	n.t.Helper()
	n.Must(os.MkdirAll(filepath.Dir(n.Path(name)), 0o755))
	n.Must(os.WriteFile(n.Path(name), []byte(text), 0o755))
}

// Read returns a file under Dir, or nothing if it is missing.
func (n *Node) Read(name string) string {
	data, _ := os.ReadFile(n.Path(name))
	return string(data)
}

// Command returns install-cni with the node's settings. A word with an upper-case start is a variable, and the rest are arguments.
func (n *Node) Command(words ...string) *exec.Cmd {
	server, err := url.Parse(n.serverURL)
	n.Must(err)
	cmd := exec.Command(testenv.Build(n.t, "install-cni"), "--ctrlz_port=0")
	if n.Mounts != "" {
		cmd = exec.Command(testenv.Program(n.t, "nsenter"), append([]string{"--mount=" + n.Mounts}, cmd.Args...)...)
	}
	cmd.Env = []string{
		"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "NODE_NAME=" + n.Name, "POD_NAMESPACE=" + n.Name, "POD_NAME=istio-cni-node-test",
		"KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port(),
		"MOUNTED_CNI_NET_DIR=" + n.Path("net.d"), "MOUNTED_CNI_BIN_DIR=" + n.Path("bin"), "CNI_BIN_SOURCE_DIR=" + n.Path("image"),
		"CNI_AGENT_RUN_DIR=" + n.Path("run"), "SERVICE_ACCOUNT_DIR=" + n.Path("account"), "MOUNTED_PROC_DIR=" + n.Path("proc"),
	}
	for _, word := range words {
		if word[0] >= 'A' && word[0] <= 'Z' {
			cmd.Env = append(cmd.Env, word)
		} else {
			cmd.Args = append(cmd.Args, word)
		}
	}
	return cmd
}

// Agent is a running install-cni.
type Agent struct {
	*Node
	Process                 *os.Process
	HealthPort, MetricsPort int

	cmd *exec.Cmd
	log string
}

// Start runs an agent until the test ends, and does not wait for it. words are as for Command.
func (n *Node) Start(words ...string) *Agent {
	n.t.Helper()
	a := &Agent{Node: n, cmd: n.Command(words...), HealthPort: n.freePort(), MetricsPort: n.freePort()}
	a.cmd.Env = append(a.cmd.Env, fmt.Sprint("HEALTH_PORT=", a.HealthPort), fmt.Sprint("MONITORING_PORT=", a.MetricsPort))
	log, err := os.CreateTemp(n.Dir, "log")
	n.Must(err)
	defer log.Close()
	a.cmd.Stdout, a.cmd.Stderr, a.log = log, log, filepath.Base(log.Name())
	n.t.Cleanup(func() {
		if n.t.Failed() {
			n.t.Logf("the agent's log:\n%s", a.Log())
		}
	})
	testenv.Start(n.t, a.cmd)
	a.Process = a.cmd.Process
	return a
}

var ports atomic.Int32

// freePort stays below the ephemeral range, from which a connection could take the port before the agent does.
func (n *Node) freePort() int {
	for range 10000 {
		port := 20000 + (os.Getpid()*100+int(ports.Add(1)))%10000
		if listener, err := net.Listen("tcp", fmt.Sprint(":", port)); err == nil {
			listener.Close()
			return port
		}
	}
	n.t.Fatal("no port is free")
	return 0
}

// Stop sends SIGTERM, and waits for exit code 0.
func (a *Agent) Stop() {
	a.t.Helper()
	a.Must(errors.Join(a.Process.Signal(syscall.SIGTERM), a.cmd.Wait()))
}

// Log is what the agent has written so far.
func (a *Agent) Log() string { return a.Read(a.log) }

// Get returns the status and body of one of the agent's endpoints; the status is 0 if it does not answer.
func (a *Agent) Get(port int, path string) (int, string) {
	response, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d%s", port, path))
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	var body bytes.Buffer
	_, err = io.Copy(&body, response.Body)
	a.Must(err)
	return response.StatusCode, body.String()
}

// Metric returns a sample, named as in /metrics, or -1 if there is none.
func (a *Agent) Metric(series string) float64 {
	_, text := a.Get(a.MetricsPort, "/metrics")
	_, rest, _ := strings.Cut(text, "\n"+series+" ")
	sample, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(cmp.Or(sample, "-1"), 64)
	a.Must(err)
	return value
}

// Eventually waits until holds returns true, and fails the test if a minute is not enough.
func (n *Node) Eventually(what string, holds func() bool) {
	n.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.t.Fatal("still not true: " + what)
		}
	}
}

// WaitReady waits for /readyz to pass.
func (a *Agent) WaitReady() *Agent {
	a.t.Helper()
	a.Eventually("the agent is ready", func() bool { code, _ := a.Get(a.HealthPort, "/readyz"); return code == http.StatusOK })
	return a
}

// WaitLog waits for the log to have some text.
func (a *Agent) WaitLog(text string) {
	a.t.Helper()
	a.Eventually("the log has "+text, func() bool { return strings.Contains(a.Log(), text) })
}

// WaitMetric waits for a sample to have a value.
func (a *Agent) WaitMetric(series string, want float64) {
	a.t.Helper()
	a.Eventually(fmt.Sprint(series, " is ", want), func() bool { return a.Metric(series) == want })
}
