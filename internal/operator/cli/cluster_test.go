package cli

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

// smallRelease stands in for the charts of an Istio release.
const smallRelease = "../cluster/testdata/release"

// session is one test's use of the package's API server, which it leaves empty.
type session struct {
	*testing.T
	*testkube.Server
	*testkube.Workloads
	stdin   string
	generic client.Client
}

func newSession(t *testing.T) *session {
	server := testkube.Shared(t)
	s := &session{T: t, Server: server, Workloads: server.RunWorkloads(t)}
	t.Cleanup(s.empty)
	return s
}

func (s *session) empty() {
	ctx := context.Background() // the test's has ended
	for _, kind := range []string{"Pod", "Event", "Secret"} {
		list := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: kind + "List"}}
		if err := s.api().List(ctx, list); err != nil {
			s.Fatal(err)
		}
		for _, o := range list.Items {
			o.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: kind}
			if err := s.api().Delete(ctx, &o, client.GracePeriodSeconds(0)); client.IgnoreNotFound(err) != nil {
				s.Fatal(err)
			}
		}
	}
	s.purge()
}

// purge uninstalls everything, and waits until the CRDs have gone.
func (s *session) purge() {
	s.ok("uninstall --purge -y")
	testkube.Eventually(s, "no CRD is left", func() bool {
		crds := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "apiextensions.k8s.io/v1", Kind: "CustomResourceDefinitionList"}}
		return s.api().List(context.Background(), crds) == nil && len(crds.Items) == 0
	})
}

// run takes the arguments as one line, and returns both outputs together.
func (s *session) run(line string) (string, int) {
	var out, errs strings.Builder
	args := append(strings.Fields(line), "--kubeconfig", s.Kubeconfig)
	code := Run(context.Background(), args, Streams{In: strings.NewReader(s.stdin), Out: &out, Err: &errs, Getenv: func(string) string { return "" }})
	return out.String() + errs.String(), code
}

// exits runs a command, which must end with the code and print each of the phrases.
func (s *session) exits(code int, line string, phrases ...string) string {
	s.Helper()
	out, got := s.run(line)
	if got != code {
		s.Fatalf("%s: exit code %d, want %d:\n%s", line, got, code, out)
	}
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			s.Errorf("%s: the output lacks %q:\n%s", line, phrase, out)
		}
	}
	return out
}

func (s *session) ok(line string, phrases ...string) string {
	s.Helper()
	return s.exits(0, line, phrases...)
}

func (s *session) tool(name string, args ...string) string {
	s.Helper()
	cmd := exec.Command(testenv.Program(s, name), args...)
	cmd.Env = testenv.BriefEnv("KUBECONFIG="+s.Kubeconfig, "HOME="+filepath.Dir(s.Kubeconfig))
	var errs strings.Builder
	cmd.Stderr = &errs
	out, err := cmd.Output()
	if err != nil {
		s.Fatalf("%s %s: %v\n%s", name, strings.Join(args, " "), err, &errs)
	}
	return strings.TrimSpace(string(out))
}

func (s *session) kubectl(args ...string) string {
	s.Helper()
	return s.tool("kubectl", args...)
}

func (s *session) file(text string) string {
	path := filepath.Join(s.TempDir(), "input.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		s.Fatal(err)
	}
	return path
}

func (s *session) resource(name, spec string) string {
	return s.file(fmt.Sprintf("apiVersion: install.istio.io/v1alpha1\nkind: IstioOperator\nmetadata: {name: %s, namespace: istio-system}\nspec: %s\n", name, spec))
}

// has checks whether the objects, each written kind/name, exist in istio-system or cluster-wide.
func (s *session) has(want bool, objects ...string) {
	s.Helper()
	for _, object := range objects {
		if got := s.exists(object); got != want {
			s.Errorf("%s exists: %v, want %v", object, got, want)
		}
	}
}

func (s *session) exists(object string) bool {
	s.Helper()
	return s.Field(s, "istio-system", object, ".metadata.name") != ""
}

func (s *session) agents() *appsv1.DaemonSet {
	s.Helper()
	ds, err := s.Client.AppsV1().DaemonSets("istio-system").Get(s.Context(), "istio-cni-node", metav1.GetOptions{})
	if err != nil {
		s.Fatal(err)
	}
	return ds
}

// agentPod makes a pod that the DaemonSet selects, as its node would report it.
func (s *session) agentPod(name string, status corev1.PodStatus) *corev1.Pod {
	s.Helper()
	pods := s.Client.CoreV1().Pods("istio-system")
	pod, err := pods.Create(s.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"k8s-app": "istio-cni-node"}},
		Spec:       corev1.PodSpec{NodeName: "node-" + name, Containers: []corev1.Container{{Name: "install-cni", Image: "localhost/agent"}}},
	}, metav1.CreateOptions{})
	if err == nil {
		pod.Status = status
		pod, err = pods.UpdateStatus(s.Context(), pod, metav1.UpdateOptions{})
	}
	if err != nil {
		s.Fatal(err)
	}
	return pod
}

// background starts a command, and returns a function that waits for it to succeed.
func (s *session) background(line string) (wait func()) {
	done := make(chan string, 1)
	go func() {
		if out, code := s.run(line); code != 0 {
			done <- out
		}
		close(done)
	}()
	return func() {
		s.Helper()
		if out, failed := <-done; failed {
			s.Fatalf("%s:\n%s", line, out)
		}
	}
}

func (s *session) await(want bool, object string) {
	s.Helper()
	testkube.Eventually(s, fmt.Sprintf("%s exists: %v", object, want), func() bool {
		return want == s.exists(object)
	})
}

const (
	installCNI = "install -y --set profile=cni"
	agentSet   = "daemonset/istio-cni-node"
	agentRole  = "clusterrole/istio-cni"
)
