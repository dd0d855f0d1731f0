# The image is HUB/operator:TAG. An empty tag is the chart's version. A published chart names its own image by
# digest, until you change hub or set tag. In a checkout, the default hub names the image that `make image` builds,
# and works only on nodes that have it loaded.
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

# Istio's charts, for istiod, ztunnel and the gateways, come from one of istioVersion, manifests.url and
# manifests.volume. Setting any of them also grants the wide permissions that those charts need.
#
# The release that the controller downloads, like 1.30.3.
istioVersion: ""
# Where from: ISTIOMIRROR/VERSION/istio-VERSION-linux-amd64.tar.gz. Empty is Istio's releases on GitHub.
istioMirror: ""
manifests:
  # The https URL of a release's .tar.gz.
  url: ""
  # A volume source, such as a persistentVolumeClaim or an image, that holds a release's manifests directory.
  volume: {}
  subPath: ""
  # A ConfigMap of PEM certificates that are trusted for the download, besides the public roots.
  caConfigMap: ""
  # The size of the volume into which archives are downloaded and unpacked.
  cacheSize: 512Mi

operator:
  # More variables for the container, such as HTTPS_PROXY, or ISTIO_MIRROR from a Secret.
  env: []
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
