{{/*
Which nodes the DaemonSet selects, as CEL for the policy that taints them. The expressions read variables.labels
and object. A user's text enters them only through toJson, whose strings are CEL's strings too.
*/}}

{{/* Whether the node matches nodeSelector and the required node affinity. Takes the values. */}}
{{- define "cni.cel.matches" -}}
  {{- $all := list -}}
  {{- range $key, $value := include "cni.strings" (list (dict "kubernetes.io/os" "linux") .nodeSelector) | fromYaml -}}
    {{- $all = append $all (include "cni.cel.label" (dict "key" $key "operator" "In" "values" (list $value))) -}}
  {{- end -}}
  {{- $required := ((.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution -}}
  {{- if kindIs "map" $required -}}
    {{- $terms := list -}}
    {{- range $required.nodeSelectorTerms -}}
      {{- $tests := list -}}
      {{- range (. | default dict).matchExpressions }}{{ $tests = append $tests (include "cni.cel.label" .) }}{{ end -}}
      {{- range (. | default dict).matchFields }}{{ $tests = append $tests (include "cni.cel.field" .) }}{{ end -}}
      {{- /* An empty term selects no node. */ -}}
      {{- $terms = append $terms (join " && " $tests | default "false") -}}
    {{- end -}}
    {{- $all = append $all (printf "(%s)" (join " || " $terms | default "false")) -}}
  {{- end -}}
  {{- join " && " $all -}}
{{- end -}}

{{/* One requirement on labels. As for the scheduler, no node meets one that is malformed. */}}
{{- define "cni.cel.label" -}}
  {{- $key := include "cni.text" .key -}}
  {{- $valid := include "cni.isLabelKey" $key -}}
  {{- $values := list -}}
  {{- range .values -}}
    {{- $values = append $values (include "cni.text" .) -}}
    {{- $valid = and $valid (regexMatch `^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$` (last $values)) -}}
  {{- end -}}
  {{- $operator := toString .operator -}}
  {{- $exists := printf "%s in variables.labels" (toJson $key) -}}
  {{- $label := printf "variables.labels[%s]" (toJson $key) -}}
  {{- if not $valid -}}
    false
  {{- else if and (has $operator (list "In" "NotIn")) $values -}}
    {{ if eq $operator "NotIn" }}!{{ end }}({{ $exists }} && {{ $label }} in {{ toJson $values }})
  {{- else if and (has $operator (list "Exists" "DoesNotExist")) (not $values) -}}
    {{ if eq $operator "DoesNotExist" }}!{{ end }}({{ $exists }})
  {{- else if and (has $operator (list "Gt" "Lt")) (eq (len $values) 1) (regexMatch (printf "^0*%d$" (atoi (first $values))) (first $values)) -}}
    {{- /* A label too large for int() is an error, which selects the node no more than false does. */ -}}
    ({{ $exists }} && {{ $label }}.matches('^[0-9]+$') && int({{ $label }}) {{ eq $operator "Gt" | ternary ">" "<" }} {{ atoi (first $values) }})
  {{- else -}}
    false
  {{- end -}}
{{- end -}}

{{/* One requirement on fields, of which Kubernetes allows only the name. */}}
{{- define "cni.cel.field" -}}
  {{- $comparison := get (dict "In" "==" "NotIn" "!=") (toString .operator) -}}
  {{- if and (eq (toString .key) "metadata.name") $comparison (eq (len (.values | default list)) 1) -}}
    object.metadata.name {{ $comparison }} {{ include "cni.text" (first .values) | toJson }}
  {{- else -}}
    false
  {{- end -}}
{{- end -}}

{{/* Whether one of the agent's tolerations covers the taint t. Takes the values. */}}
{{- define "cni.cel.tolerates" -}}
  {{- $any := list -}}
  {{- range include "cni.tolerations" . | fromYamlArray | compact -}}
    {{- $tests := list -}}
    {{- with .key }}{{ $tests = append $tests (printf "t.key == %s" (toJson .)) }}{{ end -}}
    {{- with .effect }}{{ $tests = append $tests (printf "t.effect == %s" (toJson .)) }}{{ end -}}
    {{- if eq (.operator | default "Equal") "Equal" -}}
      {{- $tests = append $tests (printf "t.?value.orValue('') == %s" (.value | default "" | toJson)) -}}
    {{- else if ne .operator "Exists" -}}
      {{- /* Gt and Lt are behind a feature gate, so the agent may not come. */ -}}
      {{- $tests = list "false" -}}
    {{- end -}}
    {{- $any = append $any (join " && " $tests | default "true") -}}
  {{- end -}}
  {{- join " || " $any -}}
{{- end -}}
