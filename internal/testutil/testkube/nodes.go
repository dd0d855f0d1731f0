package testkube

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// NotReady is the taint that the API server gives every new node. Nothing here removes it.
const NotReady = "node.kubernetes.io/not-ready:NoSchedule"

// NewNode returns a Linux node with taints that are written as for kubectl: KEY[=VALUE]:EFFECT.
func NewNode(name string, taints ...string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelOSStable: "linux"}}}
	for _, text := range taints {
		pair, effect, _ := strings.Cut(text, ":")
		key, value, _ := strings.Cut(pair, "=")
		node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)})
	}
	return node
}

// Register creates a node, and returns its taints as Taints does.
func (s *Server) Register(t testing.TB, node *corev1.Node) string {
	t.Helper()
	return s.register(t, node, metav1.CreateOptions{})
}

// TryRegister returns the taints that a node would have if it registered now.
func (s *Server) TryRegister(t testing.TB, node *corev1.Node) string {
	t.Helper()
	return s.register(t, node, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
}

func (s *Server) register(t testing.TB, node *corev1.Node, options metav1.CreateOptions) string {
	t.Helper()
	created, err := s.Client.CoreV1().Nodes().Create(t.Context(), node, options)
	if err != nil {
		t.Fatal(err)
	}
	return taintsOf(created)
}

// Taints returns a node's taints in their order, written as for kubectl and separated by spaces.
func (s *Server) Taints(t testing.TB, name string) string {
	t.Helper()
	node, err := s.Client.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return taintsOf(node)
}

func taintsOf(node *corev1.Node) string {
	var texts []string
	for _, taint := range node.Spec.Taints {
		texts = append(texts, taint.ToString())
	}
	return strings.Join(texts, " ")
}
