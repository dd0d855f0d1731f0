{{/* The agent's tolerations, as a YAML list. Takes the values. */}}
{{- define "cni.tolerations" -}}
  {{- $tolerations := .tolerations | default list -}}
  {{- /* Only the agent removes the start-up taint, so it tolerates that whatever else it does not. */ -}}
  {{- with include "cni.taint.key" . -}}
    {{- $own := dict "key" . "operator" "Exists" -}}
    {{- if not (has $own $tolerations) }}{{ $tolerations = append $tolerations $own }}{{ end -}}
  {{- end -}}
  {{- toYaml $tolerations -}}
{{- end -}}
