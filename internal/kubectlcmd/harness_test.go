package kubectlcmd

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// These tests have a real API server and no kubelet. test/e2e has the ones with real probes and agents.
func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

// cluster is the package's API server, which one test has at a time.
type cluster struct {
	testing.TB
	*testkube.Server
	// dir is where commands run. It has the checkout's charts, and Istio's under the name istios-chart.
	dir string
	// flags choose the cluster and the user.
	flags []string
}

func newCluster(t testing.TB) *cluster {
	server := testkube.Shared(t)
	c := &cluster{TB: t, Server: server, dir: t.TempDir(), flags: []string{"--kubeconfig", server.Kubeconfig}}
	c.must(os.Symlink(filepath.Join(testenv.RepoRoot(t), "deployments"), filepath.Join(c.dir, "deployments")))
	c.must(os.Symlink(filepath.Join(testenv.RepoRoot(t), "test/e2e/testdata/istio-chart"), filepath.Join(c.dir, "istios-chart")))
	c.Namespace(t, "istio-system")
	t.Cleanup(func() {
		// One request for each kind, since kubectl would make one for each object.
		for _, collection := range []string{
			"/api/v1/nodes", "/api/v1/namespaces/default/pods", "/api/v1/namespaces/default/events", "/api/v1/namespaces/kube-system/configmaps?fieldSelector=metadata.name=cilium-config",
			"/api/v1/namespaces/istio-system/{pods,secrets,configmaps,serviceaccounts}", "/apis/apps/v1/namespaces/istio-system/daemonsets",
			"/apis/rbac.authorization.k8s.io/v1/{clusterroles,clusterrolebindings,namespaces/istio-system/roles,namespaces/istio-system/rolebindings}?labelSelector=app.kubernetes.io/name=istio-cni",
		} {
			c.deleteAll(collection)
		}
	})
	return c
}

// deleteAll takes the path of a collection, in which one part may be a choice in braces.
func (c *cluster) deleteAll(path string) {
	before, rest, _ := strings.Cut(path, "{")
	choices, after, _ := strings.Cut(rest, "}")
	for choice := range strings.SplitSeq(choices, ",") {
		c.must(c.Client.CoreV1().RESTClient().Delete().RequestURI(before+choice+after).Param("gracePeriodSeconds", "0").Do(context.Background()).Error())
	}
}

func (c *cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

// sh runs a script that may use helm and kubectl.
func (c *cluster) sh(script string) string {
	c.Helper()
	cmd := exec.Command("bash", "-eo", "pipefail", "-c", script)
	path := filepath.Dir(testenv.Program(c, "helm")) + ":" + filepath.Dir(testenv.Program(c, "kubectl")) + ":" + os.Getenv("PATH")
	cmd.Dir, cmd.Env = c.dir, testenv.BriefEnv("PATH="+path, "HOME="+c.dir, "KUBECONFIG="+c.Kubeconfig)
	out, err := cmd.CombinedOutput()
	if err != nil {
		c.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func (c *cluster) write(name, text string) string {
	path := filepath.Join(c.dir, name)
	c.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// addKind defines a cluster-wide custom resource until the test ends.
func (c *cluster) addKind(group, kind, plural string) {
	c.write("crd.yaml", fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %[3]s.%[1]s},
  spec: {group: %[1]s, scope: Cluster, names: {kind: %[2]s, plural: %[3]s},
    versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`, group, kind, plural))
	c.sh("kubectl apply -f crd.yaml; kubectl wait --for=condition=Established -f crd.yaml")
	c.Cleanup(func() { c.sh("kubectl delete -f crd.yaml") })
}

// addNode registers one whose kubelet last said this of its readiness. One that has fallen silent gets no probe.
func (c *cluster) addNode(name string, ready corev1.ConditionStatus, taints ...string) {
	node := testkube.NewNode(name, taints...)
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	_, err := c.Client.CoreV1().Nodes().Create(c.Context(), node, metav1.CreateOptions{})
	c.must(err)
}

// addPod creates a pod with the status that it has.
func (c *cluster) addPod(pod *corev1.Pod) *corev1.Pod {
	pods := c.Client.CoreV1().Pods(pod.Namespace)
	created, err := pods.Create(c.Context(), pod, metav1.CreateOptions{})
	c.must(err)
	created.Status = pod.Status
	created, err = pods.UpdateStatus(c.Context(), created, metav1.UpdateOptions{})
	c.must(err)
	return created
}

func meshPod(name, node string, annotations ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "default", Annotations: map[string]string{"sidecar.istio.io/status": "{}"}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "app", Image: "app"}, {Name: "istio-proxy", Image: "proxy"}}},
	}
	for pair := range slices.Chunk(annotations, 2) {
		pod.Annotations[pair[0]] = pair[1]
	}
	return pod
}

type outcome struct {
	testing.TB
	code           int
	stdout, stderr string
}

func (c *cluster) run(args ...string) outcome { return c.runUntil(c.Context(), args...) }

func (c *cluster) runUntil(ctx context.Context, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	code := Run(ctx, slices.Concat([]string{"kubectl-istio_cni"}, c.flags, args), genericiooptions.IOStreams{In: strings.NewReader(""), Out: &stdout, ErrOut: &stderr})
	return outcome{c.TB, code, stdout.String(), stderr.String()}
}

// want checks the exit code, and that each pattern matches some lines.
func (o outcome) want(code int, patterns ...string) outcome {
	o.Helper()
	for _, pattern := range append(patterns, "") {
		if o.code != code || !regexp.MustCompile("(?m)"+pattern).MatchString(o.stdout+o.stderr) {
			o.Fatalf("want exit %d and %q, got exit %d:\n%s%s", code, pattern, o.code, o.stdout, o.stderr)
		}
	}
	return o
}

func (o outcome) lacks(text string) {
	o.Helper()
	if strings.Contains(o.stdout+o.stderr, text) {
		o.Errorf("want no %q in:\n%s%s", text, o.stdout, o.stderr)
	}
}

func decode[Report any](o outcome) (report Report) {
	o.Helper()
	if err := json.Unmarshal([]byte(o.stdout), &report); err != nil {
		o.Fatalf("%v:\n%s%s", err, o.stdout, o.stderr)
	}
	return report
}
