{{/* The agent's tolerations, as a YAML list. Takes the values. */}}
{{- define "cni.tolerations" -}}
  {{- toYaml (.tolerations | default list) -}}
{{- end -}}
