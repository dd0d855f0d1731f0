package deployments

import (
	"bytes"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

const (
	ourTaint   = taintKey + ":NoSchedule"
	otherTaint = "dedicated=db:NoSchedule"
	// removeFirst is how the agent removes a taint that is first in the list.
	removeFirst = `{"op":"remove","path":"/spec/taints/0"}`
)

// cluster is an API server with no controllers and no nodes.
type cluster struct{ *testkube.Server }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (c cluster) command(t *testing.T, stdin, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), testenv.Program(t, program), append(args, "--namespace=mesh")...)
	cmd.Env, cmd.Stdin = testenv.BriefEnv("KUBECONFIG="+c.Kubeconfig, "HOME="+filepath.Dir(c.Kubeconfig)), strings.NewReader(stdin)
	return cmd
}

func (c cluster) run(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	out, err := c.command(t, stdin, program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, args, err, out)
	}
	return string(out)
}

// runJob runs a Job's command with the real program, as the Job's service account.
func (c cluster) runJob(t *testing.T, token string, command ...string) string {
	t.Helper()
	account := t.TempDir()
	must(t, os.WriteFile(filepath.Join(account, "token"), []byte(token), 0o600))
	must(t, os.WriteFile(filepath.Join(account, "ca.crt"), c.CA, 0o600))
	server, err := url.Parse(c.URL)
	must(t, err)
	cmd := exec.Command(testenv.Build(t, command[0]), command[1:]...)
	cmd.Env = []string{"SERVICE_ACCOUNT_DIR=" + account, "KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port()}
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, out)
	}
	return string(out)
}

// helmWithHook runs helm, and stands in for the Job controller and the kubelet, which this cluster lacks.
// It calls meanwhile, if that is set, with the token of the hook's pod.
func (c cluster) helmWithHook(t *testing.T, meanwhile func(token string), values string, args ...string) {
	t.Helper()
	var out bytes.Buffer
	cmd := c.command(t, values, "helm", args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	must(t, cmd.Start())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	jobs := c.Client.BatchV1().Jobs("mesh")
	var job batchv1.Job
	testkube.Eventually(t, "the hook has a Job", func() bool {
		if len(ended) > 0 {
			t.Fatalf("helm %v ran no hook: %v\n%s", args, <-ended, &out)
		}
		list, err := jobs.List(t.Context(), metav1.ListOptions{})
		must(t, err)
		for _, job = range list.Items {
			return true
		}
		return false
	})
	pod := job.Spec.Template.Spec
	token := c.Token(t, "mesh", pod.ServiceAccountName)
	c.runJob(t, token, pod.Containers[0].Command...)
	if meanwhile != nil {
		meanwhile(token)
	}
	now := metav1.Now()
	job.Status = batchv1.JobStatus{StartTime: &now, CompletionTime: &now, Succeeded: 1, Conditions: []batchv1.JobCondition{
		{Type: batchv1.JobSuccessCriteriaMet, Status: corev1.ConditionTrue}, {Type: batchv1.JobComplete, Status: corev1.ConditionTrue},
	}}
	_, err := jobs.UpdateStatus(t.Context(), &job, metav1.UpdateOptions{})
	must(t, err)
	if err := <-ended; err != nil {
		t.Fatalf("helm %v: %v\n%s", args, err, &out)
	}
}

// agentToken returns a token like the one that the kubelet gives the agent's pod on a node.
func (c cluster) agentToken(t *testing.T, node string) string {
	t.Helper()
	pod, err := c.Client.CoreV1().Pods("mesh").Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "agent-"},
		Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: "istio-cni", Containers: []corev1.Container{{Name: "a", Image: "a"}}},
	}, metav1.CreateOptions{})
	must(t, err)
	request, err := c.Client.CoreV1().ServiceAccounts("mesh").CreateToken(t.Context(), "istio-cni", &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name}},
	}, metav1.CreateOptions{})
	must(t, err)
	return request.Status.Token
}

// tryPatch has the server judge the steps of a JSON patch, and changes nothing.
func (c cluster) tryPatch(t *testing.T, token, node, steps string, subresource ...string) error {
	client, err := kubernetes.NewForConfig(c.ConfigFor(token))
	must(t, err)
	_, err = client.CoreV1().Nodes().Patch(t.Context(), node, types.JSONPatchType, []byte("["+steps+"]"), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, subresource...)
	return err
}

func refusedByPolicy(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "ValidatingAdmissionPolicy")
}

func (c cluster) awaitTaints(t *testing.T, node *corev1.Node, want string) {
	t.Helper()
	testkube.Eventually(t, "a new node gets the taints "+want, func() bool { return c.TryRegister(t, node) == want })
}

// The steps share one server and one release, in this order.
func TestTheStartupTaintOnAnAPIServer(t *testing.T) {
	c := cluster{testkube.Start(t, testkube.MutatingPolicies())}
	for _, step := range []struct {
		name string
		run  func(*testing.T, cluster)
	}{
		{"new nodes are tainted", newNodesAreTainted},
		{"the agent can only untaint its own node", theAgentIsConfined},
		{"the hook leaves a taint that is in use", theHookLeavesATaintInUse},
		{"turning it off untaints every node", turningOffUntaints},
		{"another key and an uninstall untaint every node", uninstallingUntaints},
		{"only nodes that get an agent are tainted", onlyNodesThatGetAnAgentAreTainted},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, c) }) {
			return
		}
	}
}

func newNodesAreTainted(t *testing.T, c cluster) {
	c.Register(t, testkube.NewNode("old"))
	notes := c.run(t, taintOn+"tolerations: [{key: dedicated, operator: Exists}]", "helm", "install", "cni", chartDir, "--create-namespace", "--values=-")
	if !strings.Contains(notes, "New nodes get the taint "+ourTaint) {
		t.Errorf("the notes:\n%s", notes)
	}
	// One etcd numbers every write, so the versions give the order of creation.
	var confined, granted int
	_, err := fmt.Sscan(c.run(t, "", "kubectl", "get", "validatingadmissionpolicybinding,clusterrolebinding", "istio-cni-startup-taint",
		"-o", "jsonpath={.items[*].metadata.resourceVersion}"), &confined, &granted)
	if err != nil || granted < confined {
		t.Errorf("the right to patch was granted at %d, and confined at %d: %v", granted, confined, err)
	}
	c.awaitTaints(t, testkube.NewNode("new"), testkube.NotReady+" "+ourTaint)
	for registered, added := range map[string]bool{
		otherTaint:                     true,
		"other:NoSchedule":             false,
		ourTaint:                       false,
		taintKey + "=x:NoExecute":      false,
		taintKey + ":PreferNoSchedule": true,
		"node.cilium.io/agent-not-ready=true:NoExecute":                  true,
		"node.cloudprovider.kubernetes.io/uninitialized=true:NoSchedule": true,
	} {
		want := registered + " " + testkube.NotReady
		if added {
			want += " " + ourTaint
		}
		expect(t, "a node that registers with "+registered, c.TryRegister(t, testkube.NewNode("new", registered)), want)
	}
	c.run(t, "", "kubectl", "label", "node", "old", "a=b")
	expect(t, "a node that was there before", c.Taints(t, "old"), testkube.NotReady)
}

func theAgentIsConfined(t *testing.T, c cluster) {
	for _, name := range []string{"own", "other"} {
		node := testkube.NewNode(name, ourTaint, otherTaint)
		node.Annotations, node.Spec.Unschedulable = map[string]string{"a": "b"}, true
		c.Register(t, node)
	}
	token := c.agentToken(t, "own")
	testkube.Eventually(t, "the agent is refused another node", func() bool { return refusedByPolicy(c.tryPatch(t, token, "other", removeFirst)) })
	must(t, c.tryPatch(t, token, "own", removeFirst))

	for what, step := range map[string]string{
		"remove another taint": `{"op":"remove","path":"/spec/taints/1"}`,
		"change another taint": `{"op":"replace","path":"/spec/taints/1/value","value":"web"}`,
		"reorder the taints":   `{"op":"move","from":"/spec/taints/2","path":"/spec/taints/1"}`,
		"add a taint":          `{"op":"add","path":"/spec/taints/-","value":{"key":"a","effect":"NoExecute"}}`,
		"add its own taint":    `{"op":"add","path":"/spec/taints/-","value":{"key":"` + taintKey + `","effect":"NoExecute"}}`,
		"uncordon":             `{"op":"remove","path":"/spec/unschedulable"}`,
		"set the provider":     `{"op":"add","path":"/spec/providerID","value":"a"}`,
		"set the pods' range":  `{"op":"add","path":"/spec/podCIDR","value":"192.0.2.0/24"}`,
		"add a label":          `{"op":"add","path":"/metadata/labels/a","value":"b"}`,
		"remove the labels":    `{"op":"remove","path":"/metadata/labels"}`,
		"change an annotation": `{"op":"replace","path":"/metadata/annotations/a","value":"c"}`,
		"add a finalizer":      `{"op":"add","path":"/metadata/finalizers","value":["example.com/a"]}`,
		"add an owner":         `{"op":"add","path":"/metadata/ownerReferences","value":[{"apiVersion":"v1","kind":"Node","name":"a","uid":"a"}]}`,
	} {
		for _, steps := range []string{step, step + "," + removeFirst} {
			if err := c.tryPatch(t, token, "own", steps); !refusedByPolicy(err) {
				t.Errorf("%s, by %s: got %v, want the policy's refusal", what, steps, err)
			}
		}
	}
	if err := c.tryPatch(t, token, "own", `{"op":"replace","path":"/metadata/managedFields","value":[{}]}`); !refusedByPolicy(err) {
		t.Errorf("clear the managed fields: got %v, want the policy's refusal", err)
	}
	if err := c.tryPatch(t, c.Token(t, "mesh", "istio-cni"), "own", removeFirst); !refusedByPolicy(err) {
		t.Errorf("a token of no node: got %v, want the policy's refusal", err)
	}
	if err := c.tryPatch(t, token, "own", `{"op":"add","path":"/status/phase","value":"Terminated"}`, "status"); !apierrors.IsForbidden(err) {
		t.Errorf("change the status: got %v, want a refusal", err)
	}
	c.run(t, "", "kubectl", "label", "node", "other", "others=unconfined")
}

// Tools that apply the output of helm template run the hook as they install.
func theHookLeavesATaintInUse(t *testing.T, c cluster) {
	objects := render(t, taintOn)
	identity := strings.Join([]string{objects["ServiceAccount/istio-cni-untaint"], objects["ClusterRole/istio-cni-untaint"], objects["ClusterRoleBinding/istio-cni-untaint"]}, "\n---\n")
	c.run(t, identity, "kubectl", "create", "-f", "-")
	job := decode[batchv1.Job](t, objects, "Job/istio-cni-untaint")
	out := c.runJob(t, c.Token(t, "mesh", "istio-cni-untaint"), job.Spec.Template.Spec.Containers[0].Command...)
	if !strings.Contains(out, "nothing was changed") {
		t.Errorf("it printed %s", out)
	}
	expect(t, "taints", c.Taints(t, "own"), ourTaint+" "+otherTaint+" "+testkube.NotReady)
	c.run(t, identity, "kubectl", "delete", "-f", "-")
}

// leftOfTheTaint lists the objects that the taint or its hooks brought.
func (c cluster) leftOfTheTaint(t *testing.T) (left []string) {
	kinds := "clusterroles,clusterrolebindings,serviceaccounts,jobs,validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingadmissionpolicies,mutatingadmissionpolicybindings"
	for name := range strings.FieldsSeq(c.run(t, "", "kubectl", "get", kinds, "-o", "name")) {
		if strings.Contains(name, "/istio-cni") && strings.Contains(name, "taint") {
			left = append(left, name)
		}
	}
	return left
}

func turningOffUntaints(t *testing.T, c cluster) {
	c.helmWithHook(t, nil, "startupTaint: {enabled: false}", "upgrade", "cni", chartDir, "--values=-")
	for _, node := range []string{"own", "other"} {
		expect(t, "the taints of "+node, c.Taints(t, node), otherTaint+" "+testkube.NotReady)
	}
	expect(t, "a new node's taints", c.TryRegister(t, testkube.NewNode("new")), testkube.NotReady)
	expect(t, "what is left", c.leftOfTheTaint(t), nil)
}

func uninstallingUntaints(t *testing.T, c cluster) {
	const second = "example.com/new:NoSchedule"
	c.run(t, taintOn, "helm", "upgrade", "cni", chartDir, "--values=-")
	c.awaitTaints(t, testkube.NewNode("first"), testkube.NotReady+" "+ourTaint)
	c.Register(t, testkube.NewNode("first"))
	c.helmWithHook(t, nil, "startupTaint: {enabled: true, key: example.com/new}", "upgrade", "cni", chartDir, "--values=-")
	expect(t, "the taints of a node from before the new key", c.Taints(t, "first"), testkube.NotReady)
	expect(t, "those of a node from after", c.Register(t, testkube.NewNode("second", ourTaint)), ourTaint+" "+testkube.NotReady+" "+second)

	// As when the namespace is deleted, which leaves the policy.
	c.run(t, "", "kubectl", "delete", "serviceaccount", "istio-cni-startup-taint")
	c.awaitTaints(t, testkube.NewNode("third"), testkube.NotReady)

	c.helmWithHook(t, func(token string) {
		if err := c.tryPatch(t, token, "second", removeFirst); !refusedByPolicy(err) {
			t.Errorf("the hook removes another taint: got %v, want the policy's refusal", err)
		}
	}, "", "uninstall", "cni")
	expect(t, "taints after the uninstall", c.Taints(t, "second"), ourTaint+" "+testkube.NotReady)
	expect(t, "what is left", c.leftOfTheTaint(t), nil)

	// The manual's remedy, which fails for the nodes that lack the taint but must go on to the others.
	out, _ := c.command(t, "", "kubectl", "taint", "nodes", "--all", taintKey+"-").CombinedOutput()
	expect(t, "taints after kubectl printed "+string(out), c.Taints(t, "second"), testkube.NotReady)
}
