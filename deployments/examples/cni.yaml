# The CNI alone, beside an istiod that is installed some other way.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  name: mesh
  namespace: istio-system
spec:
  profile: cni
  components:
    cni:
      hub: registry.example.com/mesh-capture
  values:
    cni:
      excludeNamespaces: [kube-system, monitoring]
    global:
      proxy:
        excludeOutboundPorts: "5432"
