{{- if kindIs "float64" .Values.tag }}{{ fail "tag: quote it, or 1.20 is read as the number 1.2" }}{{ end }}
{{- $watched := .Values.watchedNamespaces | default "" }}
{{- $charts := include "operator.chartsFlag" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "operator.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicaCount }}
  revisionHistoryLimit: {{ int .Values.deploymentHistory }}
  selector:
    matchLabels: {name: istio-operator}
  template:
    metadata:
      labels:
        {{- $fixed := dict "name" "istio-operator" "istio.io/rev" (include "operator.revision" . | default "default") "sidecar.istio.io/inject" "false" }}
        {{- include "operator.strings" (merge $fixed (.Values.podLabels | default dict)) | indent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- include "operator.strings" . | indent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "operator.name" . }}
      nodeSelector: {{- include "operator.strings" (merge (dict) (.Values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux")) | indent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: istio-operator
          image: {{ include "operator.image" . | toJson }}
          {{- with .Values.imagePullPolicy }}
          imagePullPolicy: {{ toJson . }}
          {{- end }}
          command: [operator, server]
          args:
            - {{ printf "--monitoring-host=%s" .Values.operator.monitoring.host | toJson }}
            - --monitoring-port={{ int .Values.operator.monitoring.port }}
            - --health-address=:8081
            {{- with $charts }}
            - {{ toJson . }}
            {{- end }}
            {{- with .Values.istioMirror }}
            - {{ printf "--istio-mirror=%s" (include "operator.url" (list "istioMirror" .)) | toJson }}
            {{- end }}
          env:
            - name: WATCH_NAMESPACE
              value: {{ ternary (join "," $watched) $watched (kindIs "slice" $watched) | toJson }}
            - name: LEADER_ELECTION_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: REVISION
              value: {{ include "operator.revision" . | quote }}
            - name: WAIT_FOR_RESOURCES_TIMEOUT
              value: {{ .Values.waitForResourcesTimeout | toString | toJson }}
            {{- if $charts }}
            - {name: XDG_CACHE_HOME, value: /cache}
            {{- if .Values.manifests.caConfigMap }}
            - {name: SSL_CERT_DIR, value: /ca}
            {{- end }}
            {{- end }}
            {{- range .Values.operator.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.operator.monitoring.port }}, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            runAsUser: 1337
            runAsGroup: 1337
            runAsNonRoot: true
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            {{- with .Values.operator.seccompProfile }}
            seccompProfile: {{- toYaml . | nindent 14 }}
            {{- end }}
      {{- if $charts }}
          volumeMounts:
            {{- if .Values.manifests.volume }}
            - {name: manifests, mountPath: /manifests, subPath: {{ toJson .Values.manifests.subPath }}, readOnly: true}
            {{- end }}
            {{- if .Values.manifests.caConfigMap }}
            - {name: ca, mountPath: /ca, readOnly: true}
            {{- end }}
            - {name: cache, mountPath: /cache}
      volumes:
        {{- with .Values.manifests.volume }}
        - {{ merge (dict "name" "manifests") . | toJson }}
        {{- end }}
        {{- with .Values.manifests.caConfigMap }}
        - {name: ca, configMap: {name: {{ toString . | toJson }}}}
        {{- end }}
        - {name: cache, emptyDir: {sizeLimit: {{ .Values.manifests.cacheSize | default "512Mi" | toJson }}}}
      {{- end }}
