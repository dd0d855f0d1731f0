//go:build release

package release

import (
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const cniResource = `apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata: {name: mesh, namespace: istio-system}
spec: {profile: cni}
`

// testOnNode loads none of the product's images, so the node has only those that it pulls.
func (r *published) testOnNode(t *testing.T) {
	n := testnode.Start(t)
	r.serveOn(t, n)
	programs := r.programs(t, hostPlatform)
	cniChart := "oci://" + r.hub + "/charts/cni"

	expectPulled := func(pod *corev1.Pod, repository string) {
		t.Helper()
		_, digest, _ := strings.Cut(r.pinned[repository], "@")
		if named, runs := pod.Spec.Containers[0].Image, pod.Status.ContainerStatuses[0].ImageID; named != r.pinned[repository] || !strings.HasSuffix(runs, "@"+digest) {
			t.Errorf("%s names %s and runs %s, want %s", pod.Name, named, runs, r.pinned[repository])
		}
	}
	expectCapture := func(name string) {
		t.Helper()
		expectPulled(n.WaitForAgent(t), "install-cni")
		spec := testnode.MeshPod(name)
		spec.Spec.InitContainers[0].Image = r.pinned["install-cni"]
		pod := n.StartPod(t, spec)
		if !n.StartedCaptured(t, pod) {
			t.Errorf("pod %s was not captured from its start", name)
		}
		n.ExpectCaptured(t, pod, testnode.IPv4)
		n.Delete(t, pod)
	}

	t.Log("Helm installs the CNI's chart")
	n.Helm(t, "install", testnode.Release, cniChart, "--version", version.Version, "--plain-http", "--create-namespace")
	expectCapture("from-helm")

	t.Log("The kubectl plugin checks the released image, and its command installs the released chart")
	report := n.Run(t, filepath.Join(programs, "kubectl-istio_cni"), "precheck")
	if chart := cniChart + ":" + version.Version; !strings.Contains(report, r.pinned["install-cni"]) || !strings.Contains(report, "helm upgrade "+testnode.Release+" "+chart+" ") {
		t.Errorf("precheck says:\n%s", report)
	} else {
		n.Helm(t, "upgrade", testnode.Release, chart, "--plain-http")
	}
	n.Uninstall(t)

	t.Log("The archive's operator names both images")
	operator := filepath.Join(programs, "istio-operator")
	for repository, manifest := range map[string]string{
		"install-cni": n.Pipe(cniResource, operator, "manifest", "generate", "-f", "-").Must(t),
		"operator":    n.Run(t, operator, "operator", "dump"),
	} {
		if !strings.Contains(manifest, r.pinned[repository]) {
			t.Errorf("the manifest does not name %s:\n%s", r.pinned[repository], manifest)
		}
	}

	t.Log("Helm installs the operator's chart, and its controller installs the CNI")
	n.Helm(t, "install", "istio-operator", "oci://"+r.hub+"/charts/istio-operator", "--version", version.Version, "--plain-http", "--set", "enableCRDTemplates=true")
	n.Kubectl(t, "wait", "--for=condition=Established", "crd/istiooperators.install.istio.io")
	n.Apply(t, cniResource)
	expectCapture("from-operator")
	controllers := must(n.Client.CoreV1().Pods(testnode.Namespace).List(t.Context(), metav1.ListOptions{LabelSelector: "name=istio-operator"})).Items
	if len(controllers) != 1 {
		t.Fatalf("there are %d controllers", len(controllers))
	}
	expectPulled(&controllers[0], "operator")
}
