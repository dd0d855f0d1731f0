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

{{- /* A published chart has its image's digest in an annotation, which holds only while the values name that very image and no tag. */}}
{{- define "operator.image" -}}
{{- $named := printf "%s/operator:%v" (.Values.hub | default "" | trim | trimSuffix "/") (.Values.tag | default .Chart.AppVersion) }}
{{- $published := index .Chart.Annotations "mesh-capture/image" | default "" }}
{{- ternary $published $named (and (not .Values.tag) (hasPrefix (print $named "@") $published)) }}
{{- end }}

{{- define "operator.strings" -}}
{{- range $key, $value := . }}
{{ toJson $key }}: {{ $value | toString | toJson }}
{{- end }}
{{- end }}

{{- /* The flag that names Istio's charts, or nothing if the controller installs only the CNI. */}}
{{- define "operator.chartsFlag" -}}
{{- $flags := list }}
{{- with .Values.istioVersion }}
  {{- $version := toString . | trim | trimPrefix "v" }}
  {{- if not (regexMatch "^[0-9]+[.][0-9]+[.][0-9]+(-[0-9A-Za-z]+([.-][0-9A-Za-z]+)*)?$" $version) }}
    {{- fail (printf "istioVersion: %q is not a version of Istio; write all three numbers, like 1.30.3" $version) }}
  {{- end }}
  {{- $flags = append $flags (printf "--istio-version=%s" $version) }}
{{- end }}
{{- with .Values.manifests.url }}
  {{- $flags = append $flags (printf "--manifests=%s" (include "operator.url" (list "manifests.url" .))) }}
{{- end }}
{{- if .Values.manifests.volume }}
  {{- $flags = append $flags "--manifests=/manifests" }}
{{- end }}
{{- if gt (len $flags) 1 }}
  {{- fail "istioVersion, manifests.url and manifests.volume each name a release; set one of them" }}
{{- end }}
{{- join "" $flags }}
{{- end }}

{{- /* A value that the controller would refuse is refused here, where the user sees it. It takes the value's name and the value. */}}
{{- define "operator.url" -}}
{{- $url := last . | toString | trim }}
{{- if not (regexMatch "^(https://[^/]|http://(localhost|127[.][0-9.]+|\\[::1\\])([:/]|$))" $url) }}
  {{- fail (printf "%s: write an https URL" (first .)) }}
{{- end }}
{{- /* Kubernetes would expand $(NAME) in an argument. */}}
{{- replace "$" "$$" $url }}
{{- end }}
