package agent

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// placement is the part of a pod template that picks nodes.
type placement struct {
	NodeSelector map[string]string
	Affinity     struct {
		NodeAffinity struct {
			Required *struct {
				NodeSelectorTerms []nodeTerm
			} `json:"requiredDuringSchedulingIgnoredDuringExecution"`
		}
	}
}

type nodeTerm struct {
	MatchExpressions, MatchFields []nodeRequirement
}

type nodeRequirement struct {
	Key, Operator string
	Values        []string
}

var operators = map[string]selection.Operator{
	"In": selection.In, "NotIn": selection.NotIn, "Exists": selection.Exists, "DoesNotExist": selection.DoesNotExist,
	"Gt": selection.GreaterThan, "Lt": selection.LessThan,
}

func (p placement) selects(node string, nodeLabels labels.Set) bool {
	if !labels.SelectorFromValidatedSet(p.NodeSelector).Matches(nodeLabels) {
		return false
	}
	required := p.Affinity.NodeAffinity.Required
	return required == nil || slices.ContainsFunc(required.NodeSelectorTerms, func(t nodeTerm) bool { return t.matches(node, nodeLabels) })
}

func (t nodeTerm) matches(node string, nodeLabels labels.Set) bool {
	for _, e := range t.MatchExpressions {
		// What we cannot read counts as a match, which keeps the plugin installed.
		if r, err := labels.NewRequirement(e.Key, operators[e.Operator], e.Values); err == nil && !r.Matches(nodeLabels) {
			return false
		}
	}
	for _, f := range t.MatchFields { // the only field is the name, with In or NotIn
		if slices.Contains(f.Values, node) != (f.Operator == "In") {
			return false
		}
	}
	return len(t.MatchExpressions)+len(t.MatchFields) > 0
}
