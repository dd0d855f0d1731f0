{{- $v := include "cni.values" . | fromJson }}
{{- if and (eq $v.provider "multus") (ne $v.global.resourceScope "cluster") }}
{{- /* istiod points pods at default/istio-cni. With no spec, Multus reads the agent's file of that name. */}}
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: istio-cni
  namespace: default
  labels: {{- include "cni.labels" (list . $v dict) | nindent 4 }}
{{- end }}
