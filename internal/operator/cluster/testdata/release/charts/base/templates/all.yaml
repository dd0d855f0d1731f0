apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: envoyfilters.networking.istio.io
spec:
  group: networking.istio.io
  scope: Namespaced
  names: {kind: EnvoyFilter, plural: envoyfilters}
  versions:
    - name: v1alpha3
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: istio-reader
  namespace: {{ .Release.Namespace }}
