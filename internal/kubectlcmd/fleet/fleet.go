// Package fleet finds a cluster's nodes and their agents, and puts a question to many of them at once. It
// works through the API server alone, with the caller's own rights.
package fleet

import (
	"context"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/suggest"
)

// The names that Istio's chart and ours share.
const (
	DefaultNamespace = "istio-system"
	DaemonSetName    = "istio-cni-node"
	ConfigMapName    = "istio-cni-config"
	ContainerName    = "install-cni"
	agentSelector    = "k8s-app=" + DaemonSetName
)

// Cluster is a connection to one.
type Cluster struct {
	Client kubernetes.Interface
	config *rest.Config
	// namespace is the agents', if the user has named it.
	namespace string
}

// Connect makes no request. namespace is the agents', or empty to have it found.
func Connect(config *rest.Config, namespace string) (*Cluster, error) {
	config = rest.CopyConfig(config)
	// Limits bounds the requests that are in flight. The client's own 5 a second would take a quarter of an hour for 5,000 nodes.
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	return &Cluster{Client: client, config: config, namespace: namespace}, err
}

// DaemonSet returns the agents' DaemonSet, whether it is ours or Istio's, or nil if there is none.
func (c *Cluster) DaemonSet(ctx context.Context) (*appsv1.DaemonSet, error) {
	named := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", DaemonSetName).String()}
	found, err := c.Client.AppsV1().DaemonSets(c.namespace).List(ctx, named)
	if apierrors.IsForbidden(err) && c.namespace == "" {
		// The caller's rights may end at the usual namespace. To find nothing there proves nothing, so the error then stands.
		if usual, usualErr := c.Client.AppsV1().DaemonSets(DefaultNamespace).List(ctx, named); usualErr == nil && len(usual.Items) > 0 {
			found, err = usual, nil
		}
	}
	switch {
	case err != nil:
		return nil, Explain("look for DaemonSet "+DaemonSetName, err)
	case len(found.Items) == 0:
		return nil, nil
	case len(found.Items) > 1:
		var namespaces []string
		for _, item := range found.Items {
			namespaces = append(namespaces, item.Namespace)
		}
		return nil, remedy.Wrap(fmt.Errorf("there is a DaemonSet %s in each of %s", DaemonSetName, strings.Join(namespaces, ", ")), "choose one with --cni-namespace")
	}
	return &found.Items[0], nil
}

// Installed is DaemonSet for the commands that have nothing to do without one.
func (c *Cluster) Installed(ctx context.Context) (*appsv1.DaemonSet, error) {
	daemonSet, err := c.DaemonSet(ctx)
	switch {
	case err != nil || daemonSet != nil:
		return daemonSet, err
	case c.namespace != "":
		return nil, remedy.Wrap(fmt.Errorf("namespace %s has no DaemonSet %s", c.namespace, DaemonSetName), "name no namespace, and every one is searched")
	}
	return nil, remedy.New("this cluster has no DaemonSet "+DaemonSetName, "kubectl istio-cni precheck says how to install it")
}

// Namespace is where the agents are, or should go. daemonSet may be nil.
func (c *Cluster) Namespace(daemonSet *appsv1.DaemonSet) string {
	switch {
	case daemonSet != nil:
		return daemonSet.Namespace
	case c.namespace != "":
		return c.namespace
	}
	return DefaultNamespace
}

// Selection is the nodes that a command is about. Its zero value is all of them.
type Selection struct {
	Names  []string
	Labels string
}

// Node is a node and the agent on it.
type Node struct {
	// Node has its labels, taints, conditions and versions, and nothing else.
	*corev1.Node
	// Agent is nil if the node has none.
	Agent *Agent
}

// Nodes returns the selected nodes by name, each with its pod of daemonSet, which may be nil.
func (c *Cluster) Nodes(ctx context.Context, daemonSet *appsv1.DaemonSet, selection Selection) ([]Node, error) {
	options, onNode := metav1.ListOptions{LabelSelector: selection.Labels}, ""
	if len(selection.Names) == 1 {
		onNode = selection.Names[0]
		options.FieldSelector = fields.OneTermEqualSelector("metadata.name", onNode).String()
	}
	var nodes []Node
	var names []string
	err := List(ctx, c.Client.CoreV1().Nodes().List, options, func(node *corev1.Node) {
		names = append(names, node.Name)
		if len(selection.Names) == 0 || slices.Contains(selection.Names, node.Name) {
			nodes = append(nodes, Node{Node: trimNode(node)})
		}
	})
	if err != nil {
		return nil, Explain("list the nodes", err)
	}
	for _, name := range selection.Names {
		if !slices.Contains(names, name) {
			return nil, unknownNode(name, names)
		}
	}
	if len(nodes) == 0 {
		return nil, remedy.New("no node is selected", "kubectl get nodes --show-labels lists them")
	}
	agents, err := c.Agents(ctx, daemonSet, onNode)
	for i := range nodes {
		nodes[i].Agent = agents[nodes[i].Name]
	}
	slices.SortFunc(nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
	return nodes, err
}

func unknownNode(name string, known []string) error {
	fix := "kubectl get nodes lists them"
	if meant, ok := suggest.Nearest(name, known); ok {
		fix = "did you mean " + meant + "?"
	}
	return remedy.New(fmt.Sprintf("there is no node %q", name), fix)
}

// trimNode drops the list of images above all, which is most of a Node.
func trimNode(whole *corev1.Node) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: whole.Name, Labels: whole.Labels},
		Spec:       corev1.NodeSpec{Taints: whole.Spec.Taints},
		Status:     corev1.NodeStatus{Conditions: whole.Status.Conditions, NodeInfo: whole.Status.NodeInfo},
	}
}

// Silent returns an error if the node's kubelet has stopped reporting, so that no time is spent waiting for it.
func (n Node) Silent() error {
	for _, condition := range n.Status.Conditions {
		if condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionUnknown {
			return remedy.New("its kubelet has stopped reporting", "bring the node back, or delete it")
		}
	}
	return nil
}

// PodsOn calls visit with each of a node's pods that has not finished. With no name, it does so for the whole cluster.
func (c *Cluster) PodsOn(ctx context.Context, node string, visit func(*corev1.Pod)) error {
	selectors := []fields.Selector{
		fields.OneTermNotEqualSelector("status.phase", string(corev1.PodSucceeded)), fields.OneTermNotEqualSelector("status.phase", string(corev1.PodFailed)),
	}
	options := metav1.ListOptions{}
	if node != "" {
		// From its cache the API server finds a node's pods by an index. From etcd it would read every pod.
		selectors, options.ResourceVersion = append(selectors, fields.OneTermEqualSelector("spec.nodeName", node)), "0"
	}
	options.FieldSelector = fields.AndSelectors(selectors...).String()
	return Explain("list pods", List(ctx, c.Client.CoreV1().Pods("").List, options, func(pod *corev1.Pod) {
		if pod.DeletionTimestamp == nil {
			visit(pod)
		}
	}))
}

// List reads a page at a time, so that memory holds only what visit keeps.
func List[Page runtime.Object, Item any](ctx context.Context, list func(context.Context, metav1.ListOptions) (Page, error), options metav1.ListOptions, visit func(*Item)) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	})
	pages.PageBufferSize = 1
	return pages.EachListItem(ctx, options, func(object runtime.Object) error {
		visit(any(object).(*Item))
		return nil
	})
}

// Explain says what was being done when a request failed, and what to do about a refusal. It passes nil on.
func Explain(doing string, err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%s: %w", doing, err)
	if apierrors.IsForbidden(err) {
		return remedy.Wrap(err, "this command uses your own rights; docs/reference/kubectl.md lists those that it needs")
	}
	return err
}
