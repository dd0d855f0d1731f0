# The image is HUB/operator:TAG. The default hub names the one that `make image` builds, and works
# only on nodes that have it loaded. An empty tag is the chart's version.
hub: localhost/mesh-capture
tag: ""
imagePullPolicy: ""
imagePullSecrets: []

# Comma list of the namespaces whose resources are reconciled; empty is all. Whoever can write an
# IstioOperator there can run a privileged pod on every node.
watchedNamespaces: istio-system
# If set, only resources of this revision are reconciled, and the objects' names end in it.
revision: ""
waitForResourcesTimeout: 300s
# Installs the IstioOperator CRD. Without it the controller waits for the CRD to appear.
enableCRDTemplates: false

replicaCount: 1
deploymentHistory: 10

# A volume source, such as a persistentVolumeClaim or an image, that holds an Istio release's
# manifests directory. Setting it also grants the wide permissions that istiod's charts need.
manifests:
  volume: {}
  subPath: ""

operator:
  monitoring:
    host: 127.0.0.1
    port: 15014
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: 200m, memory: 256Mi}
  seccompProfile:
    type: RuntimeDefault

nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
