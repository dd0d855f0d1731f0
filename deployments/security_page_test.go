package deployments

import (
	"os"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// The page offers administrators an admission policy to paste, so a real API server applies it as it stands there.
func TestTheSecurityPagesPolicyKeepsPodsInAmbientMode(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/security.md")
	must(t, err)
	policy := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindSubmatch(page)
	if policy == nil {
		t.Fatal("docs/security.md has no yaml block")
	}

	c := cluster{testkube.Start(t)}
	for _, namespace := range []string{"tenant", "outside"} {
		c.Namespace(t, namespace)
		c.Token(t, namespace, "default")
	}
	c.run(t, "", "kubectl", "label", "namespace", "tenant", ambient.ModeLabel+"=ambient")
	c.run(t, string(policy[1]), "kubectl", "apply", "--filename=-")

	dryRun := []string{metav1.DryRunAll}
	create := func(namespace string, edit func(*corev1.Pod), dryRun []string) error {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "a", Image: "a"}}}}
		edit(pod)
		_, err := c.Client.CoreV1().Pods(namespace).Create(t.Context(), pod, metav1.CreateOptions{DryRun: dryRun})
		return err
	}
	annotate := func(key, value string) func(*corev1.Pod) {
		return func(p *corev1.Pod) { p.Annotations = map[string]string{key: value} }
	}
	label := func(key, value string) func(*corev1.Pod) {
		return func(p *corev1.Pod) { p.Labels = map[string]string{key: value} }
	}
	refused := func(err error) bool {
		return err != nil && strings.Contains(err.Error(), "a pod in this namespace may not")
	}
	optOut := label(ambient.ModeLabel, "none")
	testkube.Eventually(t, "the policy is in force", func() bool { return refused(create("tenant", optOut, dryRun)) })

	for name, edit := range map[string]func(*corev1.Pod){
		"the opt-out label":      optOut,
		"the node's network":     func(p *corev1.Pod) { p.Spec.HostNetwork = true },
		"a sidecar's annotation": annotate(sidecar.Status, ""),
		"no inbound capture":     annotate(ambient.BypassInboundCapture, "true"),
		"no DNS capture":         annotate(ambient.DNSCapture, "false"),
		"a rerouted interface":   annotate(ambient.RerouteVirtualInterfaces, "eth0"),
	} {
		if err := create("tenant", edit, dryRun); !refused(err) {
			t.Errorf("%s: got %v, want the policy's refusal", name, err)
		}
		if err := create("outside", edit, dryRun); err != nil {
			t.Errorf("%s, outside the mesh: %v", name, err)
		}
	}
	for name, edit := range map[string]func(*corev1.Pod){
		"another label":          label("app", "web"),
		"the label that opts in": label(ambient.ModeLabel, "ambient"),
		"the agent's annotation": annotate(ambient.Redirection, ambient.Enabled),
	} {
		if err := create("tenant", edit, dryRun); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}

	must(t, create("tenant", func(*corev1.Pod) {}, nil))
	edit := []byte(`{"metadata":{"labels":{"` + ambient.ModeLabel + `":"none"}}}`)
	if _, err := c.Client.CoreV1().Pods("tenant").Patch(t.Context(), "web", types.MergePatchType, edit, metav1.PatchOptions{}); !refused(err) {
		t.Errorf("opting an existing pod out: got %v, want the policy's refusal", err)
	}
}
