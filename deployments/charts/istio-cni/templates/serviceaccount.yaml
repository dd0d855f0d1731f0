{{- $v := include "cni.values" . | fromJson }}
{{- if ne $v.global.resourceScope "cluster" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: istio-cni
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cni.labels" (list . $v (dict "app" "istio-cni")) | nindent 4 }}
{{- with $v.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
