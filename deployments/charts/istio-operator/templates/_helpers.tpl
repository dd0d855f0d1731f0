{{- define "operator.revision" -}}
{{- $revision := .Values.revision | default "" | toString }}
{{- if not (regexMatch "^([a-z0-9]([-a-z0-9]{0,46}[a-z0-9])?)?$" $revision) }}
  {{- fail (printf "revision: %q is not a name; use up to 48 lower-case letters, digits and dashes" $revision) }}
{{- end }}
{{- if ne $revision "default" }}{{ $revision }}{{ end }}
{{- end }}

{{- define "operator.name" -}}
istio-operator{{ with include "operator.revision" . }}-{{ . }}{{ end }}
{{- end }}

{{- define "operator.labels" -}}
app.kubernetes.io/name: istio-operator
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
operator.istio.io/component: IstioOperator
istio.io/rev: {{ include "operator.revision" . | default "default" | quote }}
{{- end }}

{{- define "operator.metadata" -}}
name: {{ include "operator.name" . }}
labels: {{- include "operator.labels" . | nindent 2 }}
{{- end }}

{{- define "operator.strings" -}}
{{- range $key, $value := . }}
{{ toJson $key }}: {{ $value | toString | toJson }}
{{- end }}
{{- end }}
