{{- $v := include "cni.values" . | fromJson }}
{{- if ne $v.global.resourceScope "cluster" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: istio-cni-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cni.labels" (list . $v (dict "app" "istio-cni")) | nindent 4 }}
data: {{- include "cni.settings" $v | nindent 2 }}
{{- end }}
