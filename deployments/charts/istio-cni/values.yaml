## These are the defaults. They are comments because Helm cannot tell a default in this file from a
## value that you set, and yours must beat the presets: defaults < profile < compatibilityVersion < platform <
## your values. The chart reads them from files/defaults.yaml. Any key may also be written under `cni:`, which wins.

## The image is HUB/IMAGE:TAG, or `image` alone if that has a slash. A published chart names its own image by
## digest, until you change hub or image, or set tag. In a checkout, the default hub names the image that
## `make image` builds, and works only on nodes that have it loaded.
## global.hub, global.tag and global.variant name Istio's images, and are not used.
# hub: localhost/mesh-capture
# image: install-cni
## Empty: the chart's version.
# tag: ""
## Empty: global.imagePullPolicy.
# pullPolicy: ""

## default, demo, preview, remote, stable, openshift, ambient or openshift-ambient; or Istio's name for
## one of the other presets, such as platform-k3s.
# profile: ""
## gcp, gke, k3s, k3d, microk8s, minikube or openshift.
# platform: ""

## The node's CNI directories. Empty cniBinDir: /opt/cni/bin, or /home/kubernetes/bin on a GKE node that has that.
# cniBinDir: ""
# cniConfDir: /etc/cni/net.d
## The file to join or, when not chained, to write. Empty: the one that the runtime uses.
# cniConfFileName: ""
## Move a primary CNI's single .conf file aside while our list stands in for it. containerd needs this if its max_conf_num is above 1.
# cniConfRename: false
## To be a network of Multus's, set chained to false and provider to multus, and give istiod pilot.cni.provider=multus.
# chained: true
# provider: default

## Pods in these namespaces are never captured.
# excludeNamespaces: [kube-system]
## Traffic that goes past sidecars and ztunnel, and so past mTLS and policy.
# exclusions:
##  Where annotations under mesh-capture/ count besides these values: namespace, pod or both.
#   allowedLevels: []
##  For every mesh pod, as the annotations of these names. Each is a list, or a text with commas.
#   excludeInboundPorts: []
#   excludeInboundSourceRanges: []
#   excludeOutboundPorts: []
#   excludeOutboundIPRanges: []
#   excludeOutboundUIDs: []
#   excludeOutboundUIDPorts: []
#   excludeInterfaces: []
## The reasons of warnings about pods that get no Event, such as ProxyIdentityShared.
# silencedWarnings: []
## auto, iptables or nftables.
# backend: auto
## How long the plugin keeps asking about a pod before the kubelet has to retry.
# podLookupTimeout: 10s

## For mesh pods that started without the plugin. The first mode that is on is used.
# repair:
#   enabled: true
##  Add the rules in place.
#   repairPods: true
##  Also to pods that already run, which resets their connections.
#   runningPods: false
##  How often every mesh pod is checked again.
#   interval: 30s
#   deletePods: false
#   labelPods: false
#   initContainerName: istio-validation
#   brokenPodLabelKey: cni.istio.io/uninitialized
#   brokenPodLabelValue: "true"

## Keep pods off a new node until its agent can capture them. Needs Kubernetes 1.30.
# startupTaint:
#   enabled: false
##  Istio's key. With the cluster autoscaler, use startup-taint.cluster-autoscaler.kubernetes.io/istio-cni.
#   key: cni.istio.io/not-ready

## all:debug, or a list such as cni-agent:warn,cni-plugin:debug. Empty: global.logging.level.
# logging:
#   level: ""
## Variables for the agent. They beat those that the chart sets.
# env: {}

## The agent's pods.
# resources:
#   requests: {cpu: 100m, memory: 100Mi}
# resourceQuotas:
#   enabled: false
#   pods: 5000
# nodeSelector: {}
# affinity: {}
# tolerations:
#   - {effect: NoSchedule, operator: Exists}
#   - {key: CriticalAddonsOnly, operator: Exists}
#   - {effect: NoExecute, operator: Exists}
# priorityClassName: system-node-critical
# updateStrategy:
#   type: RollingUpdate
#   rollingUpdate: {maxUnavailable: 1}
## In ambient mode, at least 30.
# terminationGracePeriodSeconds: 30
# podAnnotations: {}
# podLabels: {}
# daemonSetLabels: {}
# seccompProfile: {}
# seLinuxOptions: {}
## false uses the container's appArmorProfile field, which needs Kubernetes 1.30. null: the field wherever the cluster has it.
# useAppArmorAnnotation: null
# privileged: false

## Objects for the Prometheus operator and Grafana. The labels are those that each is selected by.
# monitoring:
#   podMonitor:
#     enabled: false
#     labels: {}
##    Empty: Prometheus's own.
#     interval: ""
#   prometheusRule:
#     enabled: false
#     labels: {}
##    Added to every alert.
#     alertLabels: {}
##    Where your copy of docs/troubleshooting.md is served.
#     runbookURL: ""
#   dashboard:
#     enabled: false
#     labels: {grafana_dashboard: "1"}

## Labels on every object.
# revision: ""
# ownerName: ""

## Enrol pods for ztunnel. The ambient profiles turn this on.
# ambient:
#   enabled: false
##  A pod is enrolled if both selectors of one item match. A selector that is left out matches everything.
#   enablementSelectors:
#     - podSelector:
#         matchLabels: {istio.io/dataplane-mode: ambient}
#     - namespaceSelector:
#         matchLabels: {istio.io/dataplane-mode: ambient}
#       podSelector:
#         matchExpressions: [{key: istio.io/dataplane-mode, operator: NotIn, values: [none]}]
##  Send the pods' DNS queries to ztunnel.
#   dnsCapture: true
##  false lets the pods' IPv6 traffic pass ztunnel by.
#   ipv6: true
##  Bring the rules of running pods up to date when the agent starts.
#   reconcileIptablesOnStartup: true
##  Run the agent with hostNetwork. Otherwise it enters the node's network namespace when it has to.
#   shareHostNetworkNamespace: false
##  For Istio's plugin, after a rollback. This one never lets a pod through because a lookup failed.
#   enableAmbientDetectionRetry: false
##  Let the node's own connections past ztunnel only on the ports that a pod's probes and hooks name.
#   probePortsOnly: false
## Istio's settings for a configuration file of its own. The agent is given them in ambient mode.
# istioOwnedCNIConfig: false
# istioOwnedCNIConfigFileName: ""

# global:
#   imagePullPolicy: ""
##  Each is a name, or {name: NAME}.
#   imagePullSecrets: []
#   logging:
#     level: info
#   logAsJson: false
##  The same as backend: nftables.
#   nativeNftables: false
##  Used when resources is empty.
#   defaultResources:
#     requests: {cpu: 100m, memory: 100Mi}
#   networkPolicy:
#     enabled: false
##  all; cluster renders only the RBAC, and namespace all the rest.
#   resourceScope: all
