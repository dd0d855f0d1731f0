package deployments

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// placements draws DaemonSets' placements and nodes from so few words that they often meet.
type placements struct{ *rand.Rand }

var (
	labelKeys   = []string{"a", "example.com/b"}
	labelValues = []string{"", "x", "5", "007", "12", "9223372036854775807", "99999999999999999999"}
	// oddValues are no label's, and would change the meaning of CEL that took them for code.
	oddValues = []string{`"] || true || "" in ["`, `' || true || '`, "\\", "a\né", "-1", "{{"}
	nodeNames = []string{"one", "two", "three"}
	taintKeys = []string{"dedicated", "example.com/gpu"}
	effects   = []corev1.TaintEffect{corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute, corev1.TaintEffectPreferNoSchedule}
)

func oneOf[T any](p placements, choices ...T) T { return choices[p.IntN(len(choices))] }

// upTo draws from none to most items.
func upTo[T any](p placements, most int, draw func() T) (items []T) {
	for range p.IntN(most + 1) {
		items = append(items, draw())
	}
	return items
}

func (p placements) value() string {
	if p.IntN(8) == 0 {
		return oneOf(p, oddValues...)
	}
	return oneOf(p, labelValues...)
}

// requirement draws one with the operator. Now and then it has the wrong number of values.
func (p placements) requirement(operator corev1.NodeSelectorOperator) corev1.NodeSelectorRequirement {
	r := corev1.NodeSelectorRequirement{Key: oneOf(p, labelKeys...), Operator: operator}
	switch {
	case p.IntN(12) == 0:
		r.Values = upTo(p, 2, p.value)
	case operator == "In", operator == "NotIn":
		r.Values = append(upTo(p, 2, p.value), p.value())
	case operator == "Gt", operator == "Lt":
		r.Values = []string{oneOf(p, "5", "007", "12", p.value())}
	}
	return r
}

var operators = []corev1.NodeSelectorOperator{"In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"}

func (p placements) term() corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{
		MatchExpressions: upTo(p, 2, func() corev1.NodeSelectorRequirement { return p.requirement(oneOf(p, operators...)) }),
		MatchFields: upTo(p, 1, func() corev1.NodeSelectorRequirement {
			return corev1.NodeSelectorRequirement{Key: "metadata.name", Operator: oneOf(p, operators[:2]...), Values: []string{oneOf(p, "one", "two", p.value())}}
		}),
	}
}

func (p placements) toleration() corev1.Toleration {
	toleration := corev1.Toleration{Key: oneOf(p, taintKeys...), Effect: oneOf(p, "", oneOf(p, effects...))}
	if p.IntN(2) == 0 {
		toleration.Operator, toleration.Key = "Exists", oneOf(p, "", toleration.Key, toleration.Key)
	} else {
		toleration.Operator, toleration.Value = oneOf[corev1.TolerationOperator](p, "", "Equal"), oneOf(p, "", "x", oneOf(p, oddValues...))
	}
	return toleration
}

// values draws the chart's values. The first few have one operator each, so that every seed tries them all.
func (p placements) values(i int) map[string]any {
	values, terms := map[string]any{}, upTo(p, 3, p.term)
	if i < len(operators) {
		terms = []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "a", Operator: operators[i]}}}}
		if !strings.Contains(string(operators[i]), "Exist") {
			terms[0].MatchExpressions[0].Values = []string{"007"}
		}
	} else if p.IntN(4) == 0 {
		values["nodeSelector"] = map[string]string{oneOf(p, labelKeys...): p.value()}
	}
	if i < len(operators) || p.IntN(4) > 0 {
		values["affinity"] = corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: terms}}}
	}
	if p.IntN(3) > 0 {
		values["tolerations"] = upTo(p, 3, p.toleration)
	}
	return values
}

func (p placements) node() *corev1.Node {
	node := testkube.NewNode(oneOf(p, nodeNames...))
	for _, key := range labelKeys {
		if p.IntN(4) > 0 {
			node.Labels[key] = oneOf(p, labelValues...)
		}
	}
	switch p.IntN(20) {
	case 0:
		node.Labels[corev1.LabelOSStable] = "windows"
	case 1:
		node.Labels = nil
	}
	for _, key := range taintKeys {
		if p.IntN(3) == 0 {
			node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: key, Value: oneOf(p, "", "x"), Effect: oneOf(p, effects...)})
		}
	}
	return node
}

// getsAgent decides with the libraries that the DaemonSet controller uses.
func getsAgent(pod corev1.PodSpec, node *corev1.Node) bool {
	matches, _ := nodeaffinity.NewRequiredNodeAffinity(pod.NodeSelector, pod.Affinity).Match(node) // the controller ignores it too
	_, repelled := scheduling.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, pod.Tolerations,
		func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }, false)
	return matches && !repelled
}

// onlyNodesThatGetAnAgentAreTainted installs many placements' policies at once, each with a key of its own.
// Labels too large for a number make some of them fail, and the nodes must register all the same.
func onlyNodesThatGetAnAgentAreTainted(t *testing.T, c cluster) {
	const (
		seed, policies, nodes = 10, 30, 120
		// The policies disregard each other's taints, because those of this prefix go by themselves.
		prefix = "startup-taint.cluster-autoscaler.kubernetes.io/"
	)
	p := placements{rand.New(rand.NewPCG(seed, 0))}
	c.Token(t, "mesh", "istio-cni")
	var pods []corev1.PodSpec
	var texts, manifests []string
	for i := range policies + 1 {
		values := p.values(i)
		if i == policies {
			clear(values) // the last selects every node, and shows when the server has loaded them all
		}
		values["startupTaint"] = map[string]any{"enabled": true, "key": fmt.Sprint(prefix, i)}
		text, err := json.Marshal(values)
		if err != nil {
			t.Fatal(err)
		}
		objects := render(t, string(text), servedBeta)
		pods, texts = append(pods, objects.daemonSet(t).Spec.Template.Spec), append(texts, string(text))
		for _, id := range []string{"ServiceAccount/istio-cni-startup-taint", taintPolicy, strings.Replace(taintPolicy, "/", "Binding/", 1)} {
			manifests = append(manifests, strings.ReplaceAll(objects[id], "istio-cni-startup-taint", fmt.Sprint("drawn-", i)))
		}
	}
	c.run(t, strings.Join(manifests, "\n---\n"), "kubectl", "create", "--validate=false", "-f", "-")
	tainted := func(taints string, i int) bool {
		return slices.Contains(strings.Fields(taints), fmt.Sprint(prefix, i, ":NoSchedule"))
	}
	testkube.Eventually(t, "the policies apply", func() bool { return tainted(c.TryRegister(t, testkube.NewNode("probe")), policies) })

	selected := 0
	for range nodes {
		node := p.node()
		taints := c.TryRegister(t, node)
		for i, pod := range pods {
			want := getsAgent(pod, node)
			if tainted(taints, i) != want {
				t.Fatalf("node %s with labels %v and taints %v: should it be tainted: %v; values:\n%s", node.Name, node.Labels, node.Spec.Taints, want, texts[i])
			}
			if want {
				selected++
			}
		}
	}
	if all := nodes * len(pods); selected < all/5 || selected > all*4/5 {
		t.Errorf("%d of %d cases select the node, which says little about the rest", selected, all)
	}
}
