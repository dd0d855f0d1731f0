{{- /* Adds the start-up taint to each node that registers and will get an agent. */ -}}
{{- $v := include "cni.values" . | fromJson }}
{{- $key := include "cni.taint.key" $v }}
{{- $api := include "cni.taint.mutatingAPI" . }}
{{- if and $key $api (ne $v.global.resourceScope "namespace") }}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: istio-cni-startup-taint
  labels: {{- include "cni.labels" (list . $v (dict "app" "istio-cni")) | nindent 4 }}
spec:
  {{- /* A node without the taint is what there was before. A node that cannot register is worse. */}}
  failurePolicy: Ignore
  reinvocationPolicy: Never
  {{- /*
  Deleting the namespace, or going back to an operator that does not know this kind, leaves this policy with no agent
  to undo its work. So it applies only while the service account below exists. The DaemonSet would say more, but an API server stops its cache of a parameter's kind
  for good when the last policy that uses it goes, unless it caches that kind anyway, as it does this one.
  */}}
  paramKind: {apiVersion: v1, kind: ServiceAccount}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [CREATE]}
  variables:
    - {name: key, expression: {{ toJson $key | toJson }}}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: taints, expression: "object.spec.?taints.orValue([])"}
    - name: matches
      expression: {{ include "cni.cel.matches" $v | toJson }}
    {{- /* Taints that go by themselves only delay the agent. Every node registers with node.kubernetes.io/not-ready. */}}
    - name: lasting
      expression: >-
        variables.taints.filter(t, t.effect != 'PreferNoSchedule'
        && !t.key.startsWith('node.kubernetes.io/')
        && !t.key.startsWith('startup-taint.cluster-autoscaler.kubernetes.io/')
        && !t.key.startsWith('ignore-taint.cluster-autoscaler.kubernetes.io/')
        && !t.key.endsWith('/agent-not-ready')
        && !(t.key in ['node.cloudprovider.kubernetes.io/uninitialized', 'node.cluster.x-k8s.io/uninitialized', 'karpenter.sh/unregistered']))
    - name: tolerated
      expression: {{ printf "variables.lasting.all(t, %s)" (include "cni.cel.tolerates" $v) | toJson }}
    - name: present
      expression: variables.taints.exists(t, t.key == variables.key && t.effect != 'PreferNoSchedule')
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.matches || !variables.tolerated || variables.present ? [] :
          has(object.spec.taints)
          ? [JSONPatch{op: 'add', path: '/spec/taints/-', value: {'key': string(variables.key), 'effect': 'NoSchedule'}}]
          : [JSONPatch{op: 'add', path: '/spec/taints', value: [{'key': string(variables.key), 'effect': 'NoSchedule'}]}]
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: istio-cni-startup-taint
  labels: {{- include "cni.labels" (list . $v (dict "app" "istio-cni")) | nindent 4 }}
spec:
  policyName: istio-cni-startup-taint
  paramRef: {name: istio-cni-startup-taint, namespace: {{ .Release.Namespace | quote }}, parameterNotFoundAction: Allow}
{{- end }}
{{- if and $key $api (ne $v.global.resourceScope "cluster") }}
---
{{- /* Nothing runs as this account. It is the policy's switch. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: istio-cni-startup-taint
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cni.labels" (list . $v (dict "app" "istio-cni")) | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
