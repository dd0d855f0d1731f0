{{- if .Values.enableCRDTemplates }}
{{- /* Deleting the CRD would delete every resource, and so every install. */}}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{ merge (.Files.Get "files/crd.yaml" | fromYaml) $keep | toYaml }}
{{- end }}
