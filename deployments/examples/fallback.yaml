# No node agent: each pod's istio-init container writes the same rules.
# Use it with "manifest values" or "inject --config".
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  name: mesh
  namespace: istio-system
spec:
  profile: cni
  components:
    cni:
      enabled: false
      hub: registry.example.com/mesh-capture
  values:
    global:
      proxy:
        excludeOutboundPorts: "5432"
