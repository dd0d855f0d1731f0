{{- $suffix := "" }}
{{- with .Values.revision }}{{ $suffix = printf "-%s" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: istio-sidecar-injector{{ $suffix }}
  namespace: {{ .Release.Namespace }}
data:
  values: {{ pick .Values "pilot" "istio_cni" | toJson | toJson }}
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: stats{{ $suffix }}
  namespace: {{ .Release.Namespace }}
spec: {priority: -1}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: istiod{{ $suffix }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app: istiod{{ $suffix }}}
  template:
    metadata:
      labels: {app: istiod{{ $suffix }}}
    spec:
      containers:
        - name: discovery
          image: localhost/pilot:{{ .Values.global.tag | default "1.22.0" }}
