{{- /* The agent's right to remove the start-up taint. RBAC can only grant every patch of every node, so a policy narrows it. */ -}}
{{- $v := include "cni.values" . | fromJson }}
{{- $key := include "cni.taint.key" $v }}
{{- if and $key (ne $v.global.resourceScope "namespace") }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail (printf "startupTaint.enabled: Kubernetes %s cannot confine the agent to its own node, which takes 1.30; leave this off, and use istiod's pilot.taint.enabled" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $labels := include "cni.labels" (list . $v (dict "app" "istio-cni")) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: istio-cni-startup-taint
  labels: {{- $labels | nindent 4 }}
  annotations:
    {{- /* Tells the next upgrade, install-cni untaint and istio-operator which taint is in use. */}}
    mesh-capture/startup-taint: {{ toJson $key }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
{{- /*
Helm creates and deletes admission policies after RBAC, but keeps the order within a List. So the right is granted last,
by the binding, and revoked first, with the role above.
*/}}
apiVersion: v1
kind: List
metadata:
  name: istio-cni-startup-taint
items:
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata:
      name: istio-cni-startup-taint
      labels: {{- $labels | nindent 8 }}
    spec: {{- include "cni.taint.confinement" (dict "namespace" .Release.Namespace "account" "istio-cni" "key" $key "ownNode" true) | nindent 6 }}
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata:
      name: istio-cni-startup-taint
      labels: {{- $labels | nindent 8 }}
    spec: {policyName: istio-cni-startup-taint, validationActions: [Deny]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata:
      name: istio-cni-startup-taint
      labels: {{- $labels | nindent 8 }}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: istio-cni-startup-taint}
    subjects:
      - {kind: ServiceAccount, name: istio-cni, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
