{{- $v := include "cni.values" . | fromJson }}
{{- if $v.global.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ list "istio-cni" (include "cni.text" $v.revision) | compact | join "-" | toJson }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cni.labels" (list . $v (dict "k8s-app" "istio-cni-node")) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {k8s-app: istio-cni-node}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {protocol: TCP, port: 15014}
        - {protocol: TCP, port: 8000}
  {{- /* The API server's address differs from cluster to cluster. */}}
  egress:
    - {}
{{- end }}
