package agent

import (
	"encoding/json"
	"testing"
)

func TestPlacement(t *testing.T) {
	terms := func(list string) string {
		return `{"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[` + list + `]}}}}`
	}
	const inZoneB = `{"matchExpressions":[{"key":"zone","operator":"In","values":["b"]}]}`
	for spec, want := range map[string]bool{
		`{}`:                            true,
		`{"nodeSelector":{"zone":"a"}}`: true,
		`{"nodeSelector":{"zone":"b"}}`: false,
		terms(inZoneB):                  false,
		terms(`{}`):                     false,
		terms(inZoneB + `,{"matchExpressions":[{"key":"cores","operator":"Gt","values":["4"]}]}`):                  true,
		terms(`{"matchExpressions":[{"key":"gpu","operator":"DoesNotExist"},{"key":"zone","operator":"Exists"}]}`): true,
		terms(`{"matchExpressions":[{"key":"zone","operator":"Future"}]}`):                                         true,
		terms(`{"matchFields":[{"key":"metadata.name","operator":"NotIn","values":["here"]}]}`):                    false,
		terms(`{"matchFields":[{"key":"metadata.name","operator":"In","values":["here"]}]}`):                       true,
	} {
		var p placement
		if err := json.Unmarshal([]byte(spec), &p); err != nil || p.selects("here", map[string]string{"zone": "a", "cores": "8"}) != want {
			t.Errorf("%s: want %v (%v)", spec, want, err)
		}
	}
}
