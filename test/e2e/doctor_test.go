//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/agent/doctor"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// doctorFinds waits until exactly these checks fail, the first of them with this text.
func doctorFinds(t *testing.T, n *testnode.Node, text string, failing ...string) {
	t.Helper()
	testnode.Eventually(t, "doctor to find that "+text, func() error {
		result := n.Exec(n.Agent(t), "install-cni", "install-cni", "doctor", "-o", "json")
		var report doctor.Report
		if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil {
			return fmt.Errorf("%w: %v", err, result)
		}
		failed := slices.DeleteFunc(report.Checks, func(c doctor.Check) bool { return c.Status != doctor.Fail })
		named := slices.EqualFunc(failed, failing, func(c doctor.Check, name string) bool { return c.Name == name && c.Remedy != "" })
		if result.Code != 1 || !named || !strings.Contains(failed[0].Detail+"; "+failed[0].Remedy, text) {
			return fmt.Errorf("exit code %d, failures %+v", result.Code, failed)
		}
		return nil
	})
}

func TestDoctor(t *testing.T) {
	n := newNode(t)
	n.Install(t)
	pod := n.StartPod(t, testnode.WithProxyEnv(testnode.MeshPod("web"), "ISTIO_DUAL_STACK", "true"))

	t.Run("a healthy node", func(t *testing.T) {
		out := n.Exec(n.Agent(t), "install-cni", "install-cni", "doctor").Must(t)
		if strings.Count(out, "\nPASS") != 11 || !strings.Contains(out, "default/web is captured") {
			t.Errorf("want every check to pass:\n%s", out)
		}
		t.Log(out)
	})
	t.Run("an uncaptured pod", func(t *testing.T) {
		flushRules(t, n, pod)
		doctorFinds(t, n, "default/web is not captured", "pods")
	})
	n.Delete(t, pod)
	t.Run("a missing binary", func(t *testing.T) {
		n.Pause(t, n.PID(t, n.Agent(t), "install-cni")) // or it would be back at once
		if err := os.Remove(filepath.Join(n.BinDir, "istio-cni")); err != nil {
			t.Fatal(err)
		}
		doctorFinds(t, n, "/opt/cni/bin/istio-cni is missing", "binary", "agent")
	})
	t.Run("a dead token", func(t *testing.T) {
		n.Kubectl(t, "delete", "serviceaccount", "istio-cni", "-n", testnode.Namespace)
		doctorFinds(t, n, "rejects the plugin's token", "credential", "pods")
	})
	t.Run("an entry in a file that the runtime does not use", func(t *testing.T) {
		n.Install(t, "cniConfFileName="+testnode.PrimaryFile)
		if err := os.WriteFile(filepath.Join(n.NetDir, "05-first.conflist"), []byte(testnode.PrimaryConfig), 0o644); err != nil {
			t.Fatal(err)
		}
		doctorFinds(t, n, "the entry goes with "+testnode.PrimaryFile+", but the runtime uses 05-first.conflist", "entry")
	})
	t.Run("a wrong configuration directory", func(t *testing.T) {
		n.Run(t, "mkdir", "-p", "/etc/cni/elsewhere")
		n.InstallChart(t, testnode.Chart, "cniConfDir=/etc/cni/elsewhere")
		doctorFinds(t, n, "set cniConfDir=/etc/cni/net.d", "config-directory", "entry", "agent")
	})
}
