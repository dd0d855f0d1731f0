package testagent

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

const (
	account = "istio-cni"
	// DaemonSetName is that of the agent's DaemonSet in the charts.
	DaemonSetName = "istio-cni-node"
)

// Rule grants verbs on one resource.
func Rule(group, resource string, verbs ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: []string{resource}, Verbs: verbs}
}

// WatchDaemonSet is the rule that our chart has and Istio's lacks.
func WatchDaemonSet() rbacv1.PolicyRule {
	rule := Rule("apps", "daemonsets", "get", "list", "watch")
	rule.ResourceNames = []string{DaemonSetName}
	return rule
}

// Grant gives the agent's account more rules, waits until the server honours them, and returns the name
// of their ClusterRole and its binding.
func (n *Node) Grant(rules ...rbacv1.PolicyRule) string {
	n.t.Helper()
	role := n.Server.Grant(n.t, n.Name, account, rules...)
	n.Eventually("the server honours a new role", func() bool { return n.allows(rules[0]) })
	return role
}

// RevokeExtraRules takes away the extra rules that NewNode was given, and waits until the server refuses them.
func (n *Node) RevokeExtraRules() {
	n.t.Helper()
	n.Must(n.Server.Client.RbacV1().ClusterRoleBindings().Delete(n.t.Context(), n.extraRole, metav1.DeleteOptions{}))
	n.Eventually("the server forgets a role", func() bool { return !slices.ContainsFunc(n.extraRules, n.allows) })
}

// allows asks the server about the first thing that a rule grants.
func (n *Node) allows(rule rbacv1.PolicyRule) bool {
	attributes := &authorizationv1.ResourceAttributes{Namespace: n.Name, Group: rule.APIGroups[0], Resource: rule.Resources[0], Verb: rule.Verbs[0]}
	if len(rule.ResourceNames) > 0 {
		attributes.Name = rule.ResourceNames[0]
	}
	review, err := n.Server.Client.AuthorizationV1().SubjectAccessReviews().Create(n.t.Context(), &authorizationv1.SubjectAccessReview{
		Spec: authorizationv1.SubjectAccessReviewSpec{User: "system:serviceaccount:" + n.Name + ":" + account, ResourceAttributes: attributes},
	}, metav1.CreateOptions{})
	n.Must(err)
	return review.Status.Allowed
}

// UseProxy sends the agents and clients that are made from now on through a new proxy.
func (n *Node) UseProxy() *testkube.Proxy {
	proxy := n.Server.Proxy(n.t)
	n.serverURL = proxy.URL
	n.Write("account/ca.crt", string(proxy.CA))
	return proxy
}

// Client returns a client with the agent's credential, for tests that run a part in their own process.
func (n *Node) Client() *kube.Client {
	return kube.New(n.serverURL, func() (kube.Credential, error) {
		return kube.Credential{Token: n.Read("account/token"), CA: []byte(n.Read("account/ca.crt"))}, nil
	})
}

// CreateDaemonSet creates the agent's DaemonSet, which selects the label mesh=on, and a Node with that label.
func (n *Node) CreateDaemonSet() {
	n.t.Helper()
	podLabels, nodeLabels := map[string]string{"k8s-app": DaemonSetName}, map[string]string{"mesh": "on"}
	_, err := n.Server.Client.AppsV1().DaemonSets(n.Name).Create(n.t.Context(), &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: DaemonSetName},
		Spec: appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: podLabels}, Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: podLabels},
			Spec:       corev1.PodSpec{NodeSelector: nodeLabels, Containers: []corev1.Container{{Name: "a", Image: "a"}}},
		}},
	}, metav1.CreateOptions{})
	n.Must(err)
	_, err = n.Server.Client.CoreV1().Nodes().Create(n.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: nodeLabels}}, metav1.CreateOptions{})
	n.Must(err)
}

// DeleteDaemonSet deletes it. With the foreground policy it stays, terminating, since no garbage collector runs.
func (n *Node) DeleteDaemonSet(policy metav1.DeletionPropagation) {
	n.t.Helper()
	n.Must(n.Server.Client.AppsV1().DaemonSets(n.Name).Delete(n.t.Context(), DaemonSetName, metav1.DeleteOptions{PropagationPolicy: &policy}))
}
