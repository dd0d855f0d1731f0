# Istio's control plane and ingress gateway with the CNI.
# Needs Istio's charts: add --manifests istio-1.22.0/manifests.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  name: mesh
  namespace: istio-system
spec:
  hub: registry.example.com/istio
  tag: 1.22.0
  components:
    cni:
      enabled: true
      hub: registry.example.com/mesh-capture
    pilot:
      k8s:
        resources:
          requests: {memory: 1Gi}
  meshConfig:
    defaultConfig:
      proxyMetadata:
        ISTIO_META_DNS_CAPTURE: "true"
