{{/* The start-up taint's key, or nothing while the taint is off. Takes the values. */}}
{{- define "cni.taint.key" -}}
  {{- if .startupTaint.enabled -}}
    {{- $key := trim .startupTaint.key | default "cni.istio.io/not-ready" -}}
    {{- if not (include "cni.isLabelKey" $key) -}}
      {{- fail (printf "startupTaint.key: %q is not a taint's key; write it like cni.istio.io/not-ready, with no value or effect" $key) -}}
    {{- end -}}
    {{- if regexMatch `^node\.(cloudprovider\.)?kubernetes\.io/` $key -}}
      {{- fail (printf "startupTaint.key: %q belongs to Kubernetes; choose a key that nothing else uses, like cni.istio.io/not-ready" $key) -}}
    {{- end -}}
    {{- $key -}}
  {{- end -}}
{{- end -}}

{{/* "true" if the text can be a label's or a taint's key. */}}
{{- define "cni.isLabelKey" -}}
  {{- $domain := `[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*` -}}
  {{- if and (regexMatch (printf `^(%s/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$` $domain) .) (not (regexMatch `^[^/]{254}` .)) }}true{{ end -}}
{{- end -}}

{{/* The API version in which the cluster serves MutatingAdmissionPolicy, or nothing. Takes the root. */}}
{{- define "cni.taint.mutatingAPI" -}}
  {{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
    admissionregistration.k8s.io/v1
  {{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
    admissionregistration.k8s.io/v1beta1
  {{- end -}}
{{- end -}}

{{/*
The spec of a ValidatingAdmissionPolicy under which a service account can change a node in one way only: by
removing the taints with one key. Takes .namespace, .account, .key, and .ownNode to keep it to its pod's node.
Fields are compared by going through them all, so that those of later Kubernetes releases are covered too.
*/}}
{{- define "cni.taint.confinement" -}}
failurePolicy: Fail
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
matchConditions:
  - name: this-account
    expression: {{ printf "system:serviceaccount:%s:%s" .namespace .account | toJson | printf "request.userInfo.username == %s" | toJson }}
variables:
  - {name: key, expression: {{ toJson .key | toJson }}}
  - {name: before, expression: "oldObject.spec.?taints.orValue([])"}
  - {name: after, expression: "object.spec.?taints.orValue([])"}
validations:
  {{- if .ownNode }}
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    message: an agent may change only the node that its token was issued for
    reason: Forbidden
  {{- end }}
  - expression: variables.after != variables.before && variables.after == variables.before.filter(t, t.key != variables.key)
    message: {{ printf "this account may only remove the taint %s" .key | toJson }}
    reason: Forbidden
  {{- /* The API server itself records the removal in managedFields. It ignores a change to the status. */}}
  {{- range $part, $changes := dict "spec" "taints" "metadata" "managedFields" }}
  - expression: >-
      [[dyn(object.{{ $part }}), dyn(oldObject.{{ $part }})], [dyn(oldObject.{{ $part }}), dyn(object.{{ $part }})]].all(pair,
      pair[0].all(field, field == '{{ $changes }}' || field in pair[1] && pair[0][field] == pair[1][field]))
    message: this account may change nothing else in a node's {{ $part }}
    reason: Forbidden
  {{- end }}
{{- end -}}
