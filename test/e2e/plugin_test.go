//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/nodereport"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/diagnosis"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/fleet"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/precheck"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/status"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// pluginSays runs kubectl istio-cni until it exits with code and its output matches each pattern.
func pluginSays(t *testing.T, n *testnode.Node, command string, code int, patterns ...string) {
	t.Helper()
	testnode.Eventually(t, "kubectl istio-cni "+command, func() error {
		result := n.Plugin(strings.Fields(command)...)
		missing := slices.DeleteFunc(slices.Clone(patterns), func(p string) bool { return regexp.MustCompile("(?m)" + p).MatchString(result.Stdout + result.Stderr) })
		if result.Code != code || len(missing) > 0 {
			return fmt.Errorf("want exit %d and %q, got %v", code, missing, result)
		}
		t.Logf("$ kubectl istio-cni %s\n%s%s", command, result.Stdout, result.Stderr)
		return nil
	})
}

func pluginReport[Report any](t *testing.T, n *testnode.Node, command string, code int) (report Report) {
	t.Helper()
	result := n.Plugin(strings.Fields(command + " -o json")...)
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil || result.Code != code {
		t.Fatalf("%s: want exit %d: %v, %v", command, code, err, result)
	}
	return report
}

// failures gives each as "check on nodes".
func failures(findings []fleet.Finding) (all []string) {
	for _, f := range findings {
		if f.Status == nodereport.Fail {
			all = append(all, f.Name+" on "+strings.Join(f.Nodes, ","))
		}
	}
	return all
}

func probesLeft(t *testing.T, n *testnode.Node) error {
	t.Helper()
	if left := n.Kubectl(t, "get", "pods,jobs", "-A", "-l", "app.kubernetes.io/name=istio-cni-precheck", "-o", "name"); left != "" {
		return errors.New("precheck has left " + left)
	}
	return nil
}

func twoNodes(t *testing.T) (first, second *testnode.Node) {
	t.Helper()
	first = newNodeOn(t, testnode.Containerd2)
	first.InstallPlugin(t)
	second = first.Join(t, testnode.Registration{Labels: map[string]string{"pool": "b"}})
	first.LoadCNIImage(t)
	second.LoadCNIImage(t)
	return first, second
}

// useDocumentedRights has the plugin's later commands run as a user who has only the roles that its page gives.
func useDocumentedRights(t *testing.T, n *testnode.Node) {
	t.Helper()
	n.Apply(t, yamlBlock(readPage(t, "docs/reference/kubectl.md")))
	n.Kubectl(t, "create", "clusterrolebinding", "reader", "--clusterrole=kubectl-istio-cni", "--user=reader")
	n.Kubectl(t, "create", "rolebinding", "reader", "--role=kubectl-istio-cni", "--user=reader", "-n", testnode.Namespace)
	n.PluginUser = "reader"
}

// The steps share one cluster, because starting one takes longer than most of them. Each builds on those before.
func TestKubectlPlugin(t *testing.T) {
	n, second := twoNodes(t)
	// Only the first node has this directory.
	const poolDir = "/etc/cni/pool-a"
	n.Run(t, "ln", "-s", "/etc/cni/net.d", poolDir)
	step := func(name string, test func(t *testing.T)) {
		if !t.Run(name, test) {
			t.FailNow()
		}
		if err := probesLeft(t, n); err != nil {
			t.Fatal(err)
		}
	}

	step("precheck predicts an image that cannot be pulled", func(t *testing.T) {
		pluginSays(t, n, "precheck --set hub=localhost/missing", 1, `^FAIL +image +localhost/missing/install-cni:\S+ cannot be pulled`, `on 2 nodes: node, node-2$`)
	})
	step("precheck predicts a wrong directory, and does not make it", func(t *testing.T) {
		report := pluginReport[precheck.Report](t, n, "precheck --set cniConfDir="+poolDir, 1)
		if got := failures(report.Findings); !slices.Equal(got, []string{"config-directory on node-2"}) {
			t.Errorf("the failures are %q", got)
		}
		if second.Try("test", "-e", poolDir).Code == 0 {
			t.Errorf("the probe made %s", poolDir)
		}
	})
	step("precheck ends with a command that installs, with the directories that it found", func(t *testing.T) {
		before := n.NetFiles(t)
		report := pluginReport[precheck.Report](t, n, "precheck --set cniBinDir=/opt/wrong", 1)
		if got := failures(report.Findings); !slices.Equal(got, []string{"binary-directory on node,node-2"}) {
			t.Errorf("the failures are %q", got)
		}
		expectNetFiles(t, n, before)
		pluginSays(t, n, "precheck", 0, `^Now: +no Istio CNI`, `^node,node-2 +healthy +containerd://2\S+ +/etc/cni/net.d +/opt/cni/bin +ptp +no +iptables-nft,\S*nftables +yes$`)
		n.Run(t, "sh", "-ec", strings.Join(report.Install.Commands, "\n"))
		useDocumentedRights(t, n)
		pluginSays(t, n, "doctor", 0, `^2 nodes: 2 healthy`)
	})
	step("precheck predicts a node selector that drops a node", func(t *testing.T) {
		pluginSays(t, n, "precheck --set nodeSelector.pool=b", 1, `^Values: +those of Helm release istio-cni`,
			`^FAIL +selection +the node would lose its agent.*nodeSelector.*\n.*\n +on 1 node: node$`, `^ +helm upgrade istio-cni `)
	})

	var web *corev1.Pod
	step("status names a pod whose rules were flushed, and one that is refused", func(t *testing.T) {
		n.StartPod(t, pinned(testnode.MeshPod("fine"), n))
		web = second.StartPod(t, pinned(testnode.MeshPod("web"), second))
		pluginSays(t, n, "status", 0, `^node +healthy +\d\S+ +true +iptables-nft +1/1$`, `^Pods: 2 captured, 0 uncaptured, 0 refused\.$`)
		pluginSays(t, n, "inspect web", 0, `ISTIO_OUTPUT`)

		flushRules(t, second, web)
		bad := pinned(testnode.MeshPod("bad"), n)
		bad.Annotations["traffic.sidecar.istio.io/excludeOutboundPorts"] = "http"
		defer n.Delete(t, n.Create(t, bad))
		pluginSays(t, n, "status", 1, `^default +web +node-2 +uncaptured +some or all of its rules are missing; recreate the pod`,
			`^default +bad +node +refused +annotation traffic.sidecar.istio.io/excludeOutboundPorts`)
		pluginSays(t, n, "precheck node-2", 1, `^default +bad +refused +annotation traffic.sidecar.istio.io/excludeOutboundPorts`)
		pluginSays(t, n, "inspect default/web", 1, `missing`)
	})
	step("explain goes by the agents' settings", func(t *testing.T) {
		n.Install(t, "exclusions.excludeOutboundPorts=5432")
		pluginSays(t, n, "explain pod/web --to 203.0.113.7:5432", 0, `^Pod default/web: captured`, `is not captured`, `exclusions.excludeOutboundPorts`)
		pluginSays(t, n, "explain web --to nowhere", 2, `^error: --to: "nowhere" is not an IP address`)
		second.Delete(t, web)
	})
	step("kubectl completes its names", func(t *testing.T) {
		for words, want := range map[string]string{"doctor node-": "node-2\n", "explain fi": "fine\n", "status -n istio-s": "istio-system\n", "prec": "precheck\t"} {
			if got := n.Kubectl(t, strings.Fields("__complete istio-cni "+words)...); !strings.HasPrefix(got, want) {
				t.Errorf("%s is completed with %q", words, got)
			}
		}
	})
	step("a node that does not answer is not healthy", func(t *testing.T) {
		resume := second.Pause(t, second.DaemonPID(t, "kubelet"))
		defer resume()
		pluginSays(t, n, "status --node-timeout 5s", 3, `^node-2 +unchecked`, `^SKIP +not-checked +it`, `^2 nodes: 1 healthy, 0 faulty, 1 not checked`)
		pluginSays(t, n, "precheck node-2 --node-timeout 2s", 3, `^SKIP +not-checked +it`)
	})
	step("doctor names the one node whose directory is wrong", func(t *testing.T) {
		n.InstallChart(t, testnode.Chart, "cniConfDir="+poolDir, "updateStrategy.rollingUpdate.maxUnavailable=2")
		pluginSays(t, n, "doctor", 1, `^FAIL +config-directory +/etc/cni/pool-a has no primary.*\n +remedy: set cniConfDir=/etc/cni/net.d.*\n +on 1 node: node-2$`,
			`^2 nodes: 1 healthy, 1 faulty`)
		report := pluginReport[diagnosis.Report](t, n, "doctor", 1)
		if got := failures(report.Findings); slices.ContainsFunc(got, func(f string) bool { return !strings.HasSuffix(f, " on node-2") }) {
			t.Errorf("the failures are %q", got)
		}
		if got := pluginReport[status.Report](t, n, "status -l pool=b", 1).Nodes; len(got) != 1 || got[0].Ready || got[0].Verdict != fleet.Faulty {
			t.Errorf("status has %+v", got)
		}
		n.InstallChart(t, testnode.Chart, "updateStrategy.rollingUpdate.maxUnavailable=2")
		pluginSays(t, n, "doctor", 0)
		pluginSays(t, n, "precheck node-2", 0, `^Nothing is wrong with these nodes`)
	})
	step("precheck predicts Multus first", func(t *testing.T) {
		if err := second.WritePrimary(strings.Replace(testnode.PrimaryConfig, "1.0.0", "0.3.1", 1)); err != nil { // for which Multus writes no list
			t.Fatal(err)
		}
		n.Helm(t, "uninstall", testnode.Release)
		n.WaitForNoAgent(t)
		second.WaitForNoAgent(t)
		loadMultus(t, second) // so its pod runs only there
		const manifests = "test/e2e/testdata/multus-account.yaml,test/e2e/testdata/multus-thin.yaml"
		n.Kubectl(t, "apply", "-f", manifests)
		defer n.Kubectl(t, "delete", "--wait=false", "-f", manifests)
		waitForMultus(t, second)
		pluginSays(t, n, "precheck --strict", 1, `^node +healthy .* ptp +no .* yes$`, `^node-2 +faulty .* ptp +yes .* no$`,
			`^WARN +multus +Multus comes first \(00-multus.conf\).*\n.*\n +on 1 node: node-2$`)
	})
	step("the cluster removes the probes of a precheck that is killed", func(t *testing.T) {
		// The kubelet is held up, or the probe could be over before it is seen.
		resume := second.Pause(t, second.DaemonPID(t, "kubelet"))
		n.Run(t, "sh", "-c", `kubectl-istio_cni precheck node-2 --node-timeout 5s &
			until kubectl get pods -n istio-system -o name | grep -q precheck || ! kill -0 $!; do sleep 0.1; done
			kill -KILL $!`)
		resume()
		testnode.Eventually(t, "the Job to go, and to take the probe with it", func() error { return probesLeft(t, n) })
	})
}
