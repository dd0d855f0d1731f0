{{- define "labels" -}}
release: {{ .Release.Name }}
istio.io/rev: default
install.operator.istio.io/owning-resource: unknown
operator.istio.io/component: Cni
app.kubernetes.io/name: istio-cni
app.kubernetes.io/managed-by: {{ .Release.Service }}
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion }}
app.kubernetes.io/part-of: istio
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}
