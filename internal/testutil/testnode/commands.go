package testnode

import (
	"bytes"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"
)

// Command returns a command that runs inside the node, at the top of the checkout, with the node's
// PATH and kubeconfig and nothing of the caller's environment.
func (n *Node) Command(args ...string) *exec.Cmd {
	enter := []string{"--target", n.pid(), "--net", "--mount", "--pid", "--uts", "--ipc", "env", "--chdir", n.repo}
	cmd := exec.Command("nsenter", append(enter, args...)...)
	cmd.Env = slices.Clone(n.env)
	return cmd
}

// Result is how a command ended. Code is -1 if it never started.
type Result struct {
	Stdout, Stderr string
	Code           int
}

func (r Result) String() string { return fmt.Sprintf("exit %d\n%s%s", r.Code, r.Stdout, r.Stderr) }

// Must fails the test unless the command succeeded, and returns its standard output.
func (r Result) Must(t testing.TB) string {
	t.Helper()
	if r.Code != 0 {
		t.Fatal(r)
	}
	return r.Stdout
}

// Try runs a command inside the node.
func (n *Node) Try(args ...string) Result { return n.Pipe("", args...) }

// Pipe is Try with standard input.
func (n *Node) Pipe(stdin string, args ...string) Result {
	var stdout, stderr bytes.Buffer
	cmd := n.Command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		fmt.Fprintln(&stderr, err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Run runs a command inside the node, which must succeed, and returns its standard output.
func (n *Node) Run(t testing.TB, args ...string) string {
	t.Helper()
	result := n.Try(args...)
	if result.Code != 0 {
		t.Fatalf("%s: %v", strings.Join(args, " "), result)
	}
	return result.Stdout
}

// Kubectl runs kubectl, which must succeed.
func (n *Node) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return n.Run(t, append([]string{"kubectl"}, args...)...)
}

// Helm runs helm in Namespace, which must succeed.
func (n *Node) Helm(t testing.TB, args ...string) string {
	t.Helper()
	return n.Run(t, append([]string{"helm", "--namespace", Namespace}, args...)...)
}

// Apply applies a manifest, in the default namespace unless it names another.
func (n *Node) Apply(t testing.TB, manifest string) {
	t.Helper()
	n.Pipe(manifest, "kubectl", "apply", "-f", "-").Must(t)
}

// waitTimeout is generous because the machine may be loaded.
const waitTimeout = 3 * time.Minute

// Eventually calls try until it returns nil, and fails the test with its last error if it never does.
func Eventually(t testing.TB, what string, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); ; time.Sleep(200 * time.Millisecond) {
		err := try()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", waitTimeout, what, err)
		}
	}
}
