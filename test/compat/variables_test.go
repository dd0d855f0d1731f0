//go:build compat

package compat

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// invocation is a command line that reads its variables and then ends at once, with no cluster.
// Variables that only a running agent or controller reads are checked in running_test.go.
type invocation struct {
	command string
	env     []string
}

// dirPlaceholder stands for the run's temporary folder.
const dirPlaceholder = "$DIR"

// ownDirs keeps install-cni away from the machine's CNI directories.
var ownDirs = []string{"MOUNTED_CNI_NET_DIR=$DIR", "MOUNTED_CNI_BIN_DIR=$DIR", "CNI_AGENT_RUN_DIR=$DIR"}

var invocations = []invocation{
	{command: "install-cni", env: ownDirs},
	{command: "install-cni doctor", env: ownDirs},
	{command: "install-cni uninstall", env: ownDirs},
	{command: "istio-iptables --dry-run", env: []string{"ISTIO_SERVICE_CIDR=*", "ISTIO_INBOUND_PORTS=*"}},
	{command: "istio-iptables --skip-rule-apply"},
	{command: "istio-iptables inspect shop/web", env: ownDirs},
	{command: "istio-operator server"},
	{command: "istio-operator server", env: []string{"WATCH_NAMESPACE="}},
	{command: "istio-operator verify-install"},
}

// sample is no boolean, number, duration, address or absolute path, so most variables refuse it. It is
// a user and a group, so those that name one change the rules. Each run also has a folder of this name,
// which holds a broken .kube/config, for the variables that lead to a kubeconfig.
const sample = "root"

var timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-][\d:]+)`)

// try runs the invocation with more variables. The outcome is the exit code, the output, and the flags
// that were set, which is the only early sign of a variable that holds free text.
func (i invocation) try(t *testing.T, c checkout, env ...string) (p process, outcome string) {
	t.Helper()
	args := strings.Fields(i.command)
	c.program(t, args[0]) // so that building it does not count against the deadline
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	dir := t.TempDir()
	must(t, os.CopyFS(filepath.Join(dir, sample), fstest.MapFS{".kube/config": {Data: []byte("broken")}}))
	env = slices.Concat(i.env, env)
	for n := range env {
		env[n] = strings.ReplaceAll(env[n], dirPlaceholder, dir)
	}
	p = c.command(ctx, t, dir, args, env)
	// Whatever a variable makes it do, the machine's rules are safe.
	p.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	out, err := p.CombinedOutput()
	if p.ProcessState == nil || ctx.Err() != nil {
		t.Fatalf("%s: %s with %q did not run to its end: %v\n%s", c.name, i.command, env, err, out)
	}
	outcome = fmt.Sprintf("exit %d\n%s\n%q", p.ProcessState.ExitCode(), out, p.flagsSet(t))
	return p, timestamp.ReplaceAllString(strings.ReplaceAll(outcome, dir, dirPlaceholder), "TIME")
}

// reactions returns those of the variables that change the invocation's outcome.
func (i invocation) reactions(t *testing.T, c checkout, variables []string) []string {
	t.Helper()
	_, usual := i.try(t, c)
	if _, again := i.try(t, c); again != usual {
		t.Fatalf("%s: two runs differ, so every variable would seem to have an effect; hide what varies:\n%s\n\n%s", c.name, usual, again)
	}
	return slices.DeleteFunc(slices.Clone(variables), func(variable string) bool {
		_, outcome := i.try(t, c, variable+"="+sample)
		return outcome == usual
	})
}

func TestVariablesStillWork(t *testing.T) {
	testenv.Root(t)
	release, tree := checkouts(t)
	for _, i := range invocations {
		t.Run(i.command, func(t *testing.T) {
			released, _ := i.try(t, release)
			current, _ := i.try(t, tree)
			variables := released.ownVariables(t)
			expectKept(t, "lookups of variables", variables, current.allVariables(t))

			effective := i.reactions(t, release, variables)
			expectKept(t, "reactions to variables", effective, i.reactions(t, tree, effective))
			t.Logf("looked up, but with no effect that this command shows: %v", missing(variables, effective))
		})
	}
}
