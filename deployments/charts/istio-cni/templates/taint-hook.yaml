{{- /*
Takes the start-up taint off every node once nothing else will: after an uninstall, and after an upgrade that turns the
taint off or changes its key. Afterwards, because the policy that adds the taint must be gone first, and so that a hook
that cannot run never blocks an uninstall. istio-operator leaves these objects out, and removes the taint itself.
*/ -}}
{{- $v := include "cni.values" . | fromJson }}
{{- $current := include "cni.taint.key" $v }}
{{- $hooks := list }}
{{- if ne $v.global.resourceScope "namespace" }}
  {{- with $current }}
    {{- $hooks = append $hooks (dict "event" "post-delete" "name" "istio-cni-untaint" "key" .) }}
  {{- end }}
  {{- if .Release.IsUpgrade }}
    {{- $previous := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "istio-cni-startup-taint" | dig "metadata" "annotations" "mesh-capture/startup-taint" "" }}
    {{- if and $previous (ne $previous $current) }}
      {{- $hooks = append $hooks (dict "event" "post-upgrade" "name" "istio-cni-untaint-previous" "key" $previous) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* A hook object's name, labels and annotations. Takes the root, the values, the hook and the object's weight. */}}
{{- define "cni.taint.hookMetadata" -}}
name: {{ (index . 2).name }}
labels: {{- include "cni.labels" (list (index . 0) (index . 1) (dict "app" "istio-cni-untaint")) | nindent 2 }}
annotations:
  helm.sh/hook: {{ (index . 2).event }}
  helm.sh/hook-weight: {{ index . 3 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- range $hook := $hooks }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 1) | nindent 2 }}
spec: {{- include "cni.taint.confinement" (dict "namespace" $.Release.Namespace "account" .name "key" .key) | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 2) | nindent 2 }}
spec: {policyName: {{ .name }}, validationActions: [Deny]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 3) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
{{- with $v.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 3) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [istio-cni-startup-taint]
    verbs: [list]
  {{- if eq $v.platform "openshift" }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 4) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "cni.taint.hookMetadata" (list $ $v $hook 5) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  {{- /* Within Helm's own five minutes. A Job that failed stays for an hour, for its log. */}}
  activeDeadlineSeconds: 240
  backoffLimit: 1
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app: istio-cni-untaint, sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
    spec:
      serviceAccountName: {{ .name }}
      restartPolicy: Never
      {{- /* So that it needs no CNI plugin, least of all the one that is being removed. */}}
      hostNetwork: true
      nodeSelector: {{- include "cni.strings" (list (dict "kubernetes.io/os" "linux") (pick $v.nodeSelector "kubernetes.io/arch")) | nindent 8 }}
      tolerations:
        - {effect: NoSchedule, operator: Exists}
        - {key: {{ toJson .key }}, operator: Exists}
        {{- /* Matches no taint. It keeps the API server from adding the toleration that would allow a dead node. */}}
        - {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
      {{- /*
      Every node may be tainted, so it has to tolerate that. But the scheduler favours an empty node, which may be empty
      because this very image does not start there. Pods that are not a DaemonSet's show which nodes work.
      */}}
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                namespaceSelector: {}
                labelSelector:
                  matchExpressions: [{key: pod-template-generation, operator: DoesNotExist}]
      containers:
        - name: untaint
          image: {{ include "cni.image" (list $ $v) | toJson }}
          {{- with $v.pullPolicy | default $v.global.imagePullPolicy }}
          imagePullPolicy: {{ toJson . }}
          {{- end }}
          command: [install-cni, untaint, {{ printf "--startup-taint=%s" .key | toJson }}]
          {{- with pick $v.env "KUBERNETES_SERVICE_HOST" "KUBERNETES_SERVICE_PORT" "SKIP_TLS_VERIFY" }}
          env:
            {{- range $name, $value := . }}
            - {name: {{ $name }}, value: {{ include "cni.text" $value | toJson }}}
            {{- end }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- include "cni.resources" $v | nindent 12 }}
          securityContext:
            runAsUser: 65534
            runAsGroup: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
