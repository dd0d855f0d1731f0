# The control plane and an ingress gateway. Every other profile is laid over this one.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  namespace: istio-system
spec:
  components:
    base:
      enabled: true
    pilot:
      enabled: true
    ingressGateways:
      - name: istio-ingressgateway
        enabled: true
    egressGateways:
      - name: istio-egressgateway
        enabled: false
  values:
    defaultRevision: ""
    global:
      istioNamespace: istio-system
      configValidation: true
