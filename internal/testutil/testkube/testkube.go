// Package testkube runs a real etcd and kube-apiserver on loopback for tests, with TLS, RBAC and
// service-account tokens. Nothing else runs: no pod is scheduled, no status is written, no owned
// object is collected and no deleted namespace goes away unless the test does it.
package testkube

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// Server is a running API server.
type Server struct {
	// Config is an administrator's, with no rate limit. Copy it before changing it.
	Config *rest.Config
	// Client uses Config.
	Client kubernetes.Interface
	// Kubeconfig is the path of an administrator's kubeconfig file.
	Kubeconfig string
	// URL is https://127.0.0.1:PORT.
	URL string
	// CA is the PEM that verifies the server.
	CA []byte

	dir  string
	stop func() error
	// mappings has the *meta.RESTMapping of each kind that Field was asked for.
	mappings sync.Map
}

// Flags are further flags of the API server, by name.
type Flags map[string]string

// MutatingPolicies makes a server serve MutatingAdmissionPolicy, which Kubernetes 1.34 does only on request.
func MutatingPolicies() Flags {
	return Flags{"feature-gates": "MutatingAdmissionPolicy=true", "runtime-config": "admissionregistration.k8s.io/v1beta1=true"}
}

// Start runs a server for one test.
func Start(t testing.TB, flags ...Flags) *Server {
	t.Helper()
	s, err := start(programs(t), flags...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.stop(); err != nil {
			t.Errorf("stop the API server: %v", err)
		}
	})
	return s
}

var shared struct {
	inMain bool
	once   sync.Once
	server *Server
	err    error
}

// Shared returns the package's one server, which starts on first use. TestMain must call Main.
func Shared(t testing.TB) *Server {
	t.Helper()
	if !shared.inMain {
		t.Fatal("testkube.Shared needs: func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }")
	}
	paths := programs(t)
	shared.once.Do(func() { shared.server, shared.err = start(paths) })
	if shared.err != nil {
		t.Fatal(shared.err)
	}
	return shared.server
}

// Main runs a package's tests, stops the shared server, and returns the exit code.
func Main(m *testing.M) int {
	shared.inMain = true
	code := m.Run()
	if shared.server != nil {
		if err := shared.server.stop(); err != nil {
			fmt.Fprintln(os.Stderr, "stop the API server:", err)
			return 1
		}
	}
	return code
}

// Pause freezes the API server, as an outage would, until resume is called or the test ends.
func (s *Server) Pause(t testing.TB) (resume func()) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(s.dir, "kube-apiserver.pid"))
	if err != nil {
		t.Fatal(err)
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		t.Fatal(err)
	}
	signal := func(sig syscall.Signal) {
		if err := syscall.Kill(pid, sig); err != nil {
			t.Errorf("signal the API server: %v", err)
		}
	}
	signal(syscall.SIGSTOP)
	resume = sync.OnceFunc(func() { signal(syscall.SIGCONT) })
	t.Cleanup(resume)
	// Kill returns before the threads have stopped, and on a busy machine they could answer one more request.
	stopped := func(context.Context) (bool, error) { return allThreadsStopped(pid), nil }
	if err := wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, stopped); err != nil {
		t.Fatalf("wait for the API server to stop: %v", err)
	}
	return resume
}

func allThreadsStopped(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid)) // the pattern is well formed
	for _, thread := range threads {
		if status, err := os.ReadFile(thread); err != nil || !strings.Contains(string(status), "State:\tT") {
			return false
		}
	}
	return len(threads) > 0
}

func programs(t testing.TB) map[string]string {
	t.Helper()
	paths := map[string]string{}
	for _, name := range []string{"etcd", "kube-apiserver", "setpriv"} {
		paths[name] = testenv.Program(t, name)
	}
	return paths
}

func start(paths map[string]string, flags ...Flags) (_ *Server, err error) {
	dir, err := os.MkdirTemp("", "testkube-")
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig"), stop: func() error { return os.RemoveAll(dir) }}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.stop())
		}
	}()

	// The wrappers record the pid, and tie each daemon to this process so that a panic leaves none.
	for _, name := range []string{"etcd", "kube-apiserver"} {
		script := fmt.Sprintf("#!/bin/sh\necho $$ >\"$0.pid\"\nexec %q --pdeathsig KILL %q \"$@\"\n", paths["setpriv"], paths[name])
		syscall.ForkLock.RLock() // a fork while the file is open would make it "text file busy"
		err := os.WriteFile(filepath.Join(dir, name), []byte(script), 0o700)
		syscall.ForkLock.RUnlock()
		if err != nil {
			return nil, err
		}
	}
	// The server would check a client certificate's signature on every request, which takes a tenth of its time.
	adminToken, tokens := rand.Text(), filepath.Join(dir, "tokens.csv")
	if err := os.WriteFile(tokens, []byte(adminToken+",admin,admin,system:masters\n"), 0o600); err != nil {
		return nil, err
	}
	logPath := filepath.Join(dir, "log")
	log, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	ctrllog.SetLogger(logr.Discard()) // left unset, it prints a stack
	env := &envtest.Environment{
		UseExistingCluster:       new(false),
		ControlPlaneStartTimeout: 3 * time.Minute,
		ControlPlaneStopTimeout:  time.Minute,
		ControlPlane: envtest.ControlPlane{
			Etcd:      &envtest.Etcd{Path: filepath.Join(dir, "etcd"), Err: log},
			APIServer: &envtest.APIServer{Path: filepath.Join(dir, "kube-apiserver"), Err: log},
		},
	}
	env.ControlPlane.APIServer.Address = "127.0.0.1"
	env.ControlPlane.APIServer.Configure().
		Set("bind-address", "127.0.0.1").
		Set("advertise-address", "127.0.0.1").
		Set("token-auth-file", tokens).
		Set("endpoint-reconciler-type", "none").
		Set("service-cluster-ip-range", "203.0.113.0/24").
		Set("enable-aggregator-routing", "true"). // so a webhook whose Service has no endpoints fails at once, and no cluster IP is dialled
		Set("shutdown-send-retry-after", "true")  // or open watches hold up the stop for a minute
	for _, set := range flags {
		for name, value := range set {
			env.ControlPlane.APIServer.Configure().Append(name, value)
		}
	}

	release, err := testenv.OnKeptThread(func() (err error) {
		s.Config, err = env.Start()
		return err
	})
	s.stop = func() error {
		defer release()
		return errors.Join(env.Stop(), os.RemoveAll(dir))
	}
	if err != nil {
		text, _ := os.ReadFile(logPath) // only adds to the error below
		return nil, fmt.Errorf("start the API server: %w\n%s", err, text[max(0, len(text)-4000):])
	}

	s.Config = s.ConfigFor(adminToken)
	s.Config.QPS = -1
	s.URL, s.CA = strings.TrimSuffix(s.Config.Host, "/"), s.Config.CAData
	s.Client, err = kubernetes.NewForConfig(s.Config)
	if err != nil {
		return nil, err
	}
	return s, s.writeKubeconfig(s.Kubeconfig, adminToken)
}
