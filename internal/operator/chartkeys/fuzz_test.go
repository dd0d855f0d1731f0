package chartkeys

import (
	"regexp"
	"testing"
)

// FuzzTemplate checks that each way to read a value makes its key known, whatever the rest of the template holds.
func FuzzTemplate(f *testing.F) {
	f.Add("pilot", `{{- $gateway := index .Values "gateways" "istio-ingressgateway" }}{{ $gateway.ports | toYaml }}`)
	f.Add("k_1", `{{ if hasKey (.Values.a).b "c" }}{{ dig "a" "b" "" .Values }}{{/* .Values.x */}}{{ dig .Values }}{{`)
	f.Add("x", `{{ $_ := set $ "Values" (mustMergeOverwrite $.Values (index $.Values "cni") .Values.cni) }}`)
	isKey := regexp.MustCompile(`^[a-z]\w*$`).MatchString
	f.Fuzz(func(t *testing.T, key, rest string) {
		if !isKey(key) {
			return
		}
		for _, action := range []string{
			"{{ .Values.top." + key + " }}", "{{-  ($.Values.top)." + key + "|quote -}}", `{{ index .Values "top" "` + key + `" }}`,
			`{{ dig "top" "` + key + `" "" .Values }}`, "{{ $v := .Values.top }}{{ $v." + key + " }}",
		} {
			var keys Keys
			keys.AddTemplate(action + rest)
			if top := keys.children["top"]; top == nil || top.children[key] == nil {
				t.Errorf("%q does not make top.%s known", action+rest, key)
			}
		}
	})
}
