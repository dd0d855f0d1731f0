apiVersion: v1
kind: Service
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "operator.metadata" . | nindent 2 }}
    name: istio-operator
spec:
  selector:
    name: istio-operator
    istio.io/rev: {{ include "operator.revision" . | default "default" | quote }}
  ports:
    - {name: http-metrics, port: 8383, targetPort: metrics, protocol: TCP}
