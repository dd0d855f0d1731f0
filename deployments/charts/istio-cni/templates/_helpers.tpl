{{/* A scalar as text. toString would write a million as 1e+06. */}}
{{- define "cni.text" -}}
  {{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* "true" unless the value is null or a blank text. Unlike `if`, it takes 0 and false for values. */}}
{{- define "cni.isSet" -}}
  {{- if and (not (kindIs "invalid" .)) (include "cni.text" . | trim) }}true{{ end -}}
{{- end -}}

{{/*
The scalars of a list that are not blank, each followed by a comma. Here and elsewhere a list of the user's is
written out item by item, because append copies the whole list each time.
*/}}
{{- define "cni.commaList" -}}
  {{- range . }}{{ with include "cni.text" . | trim }}{{ . }},{{ end }}{{ end -}}
{{- end -}}

{{/* The scalars of a list as a JSON list of strings. */}}
{{- define "cni.texts" -}}
  [{{ range $i, $item := . }}{{ if $i }},{{ end }}{{ include "cni.text" $item | toJson }}{{ end }}]
{{- end -}}

{{/* A list of maps as one map of strings, in YAML. The last to have a key wins. */}}
{{- define "cni.strings" -}}
  {{- $all := dict -}}
  {{- range . -}}
    {{- range $key, $value := . }}{{ $_ := set $all $key (include "cni.text" $value) }}{{ end -}}
  {{- end -}}
  {{- toYaml $all -}}
{{- end -}}

{{/* An object's labels. Takes the root, the values, and then maps of further labels. */}}
{{- define "cni.labels" -}}
  {{- $root := index . 0 -}}
  {{- $v := index . 1 -}}
  {{- $common := dict
        "release" $root.Release.Name
        "istio.io/rev" ($v.revision | default "default")
        "install.operator.istio.io/owning-resource" ($v.ownerName | default "unknown")
        "operator.istio.io/component" "Cni"
        "app.kubernetes.io/name" "istio-cni"
        "app.kubernetes.io/instance" $root.Release.Name
        "app.kubernetes.io/managed-by" $root.Release.Service
        "app.kubernetes.io/part-of" "istio"
        "app.kubernetes.io/version" ($root.Chart.AppVersion | replace "+" "_")
        "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") -}}
  {{- include "cni.strings" (prepend (slice . 2) $common) -}}
{{- end -}}

{{/*
The agent's image. Takes the root and the values. A published chart has its image's digest in an annotation, which
holds only while the values name that very image and no tag.
*/}}
{{- define "cni.image" -}}
  {{- $root := index . 0 -}}
  {{- $v := index . 1 -}}
  {{- $image := trim $v.image -}}
  {{- if contains "/" $image -}}
    {{- $image -}}
  {{- else -}}
    {{- $tag := include "cni.text" $v.tag | trim -}}
    {{- $named := printf "%s/%s:%s" (trim $v.hub | trimSuffix "/") $image ($tag | default $root.Chart.AppVersion) -}}
    {{- $published := index $root.Chart.Annotations "mesh-capture/image" | default "" -}}
    {{- ternary $published $named (and (not $tag) (hasPrefix (print $named "@") $published)) -}}
  {{- end -}}
{{- end -}}

{{/* The annotation that names the agent's AppArmor profile. Kubernetes 1.30 deprecated it. */}}
{{- define "cni.appArmorAnnotation" }}container.apparmor.security.beta.kubernetes.io/install-cni{{ end -}}

{{/* The agent's --log_output_level. Takes the values. */}}
{{- define "cni.logLevels" -}}
  {{- or .logging.level .global.logging.level "info" }}{{ with .logLevel }},cni-plugin:{{ . }}{{ end -}}
{{- end -}}

{{/* The agent's settings, as the ConfigMap holds them. */}}
{{- define "cni.settings" -}}
  {{- $settings := dict
        "CHAINED_CNI_PLUGIN" .chained
        "CNI_NET_DIR" .cniConfDir
        "CNI_BIN_DIR" .cniBinDir
        "EXCLUDE_NAMESPACES" (include "cni.commaList" .excludeNamespaces | trimSuffix ",")
        "CAPTURE_BACKEND" .backend
        "POD_LOOKUP_TIMEOUT" .podLookupTimeout
        "NATIVE_NFTABLES" (or .global.nativeNftables (eq .backend "nftables"))
        "REPAIR_ENABLED" .repair.enabled
        "REPAIR_REPAIR_PODS" .repair.repairPods
        "REPAIR_RUNNING_PODS" .repair.runningPods
        "REPAIR_INTERVAL" .repair.interval
        "REPAIR_DELETE_PODS" .repair.deletePods
        "REPAIR_LABEL_PODS" .repair.labelPods
        "REPAIR_INIT_CONTAINER_NAME" .repair.initContainerName
        "REPAIR_BROKEN_POD_LABEL_KEY" .repair.brokenPodLabelKey
        "REPAIR_BROKEN_POD_LABEL_VALUE" .repair.brokenPodLabelValue -}}
  {{- with .cniConfFileName }}{{ $_ := set $settings "CNI_CONF_NAME" . }}{{ end -}}
  {{- if .cniConfRename }}{{ $_ := set $settings "CNI_CONF_RENAME" true }}{{ end -}}
  {{- with include "cni.taint.key" . }}{{ $_ := set $settings "STARTUP_TAINT" . }}{{ end -}}
  {{- include "cni.strings" (list $settings (include "cni.ambient.settings" . | fromJson) (include "cni.exclusions.settings" . | fromJson) .env) -}}
{{- end -}}

{{/* The agent's resources: the chart's own, or else the global ones. */}}
{{- define "cni.resources" -}}
  {{- $chosen := dict -}}
  {{- range list .resources .global.defaultResources -}}
    {{- if not $chosen -}}
      {{- range $key, $value := . }}{{ if $value }}{{ $_ := set $chosen $key $value }}{{ end }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- toYaml $chosen -}}
{{- end -}}
