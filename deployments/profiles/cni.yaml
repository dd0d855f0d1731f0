# The CNI alone, beside an istiod that is installed some other way.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
spec:
  components:
    base:
      enabled: false
    pilot:
      enabled: false
    ingressGateways:
      - name: istio-ingressgateway
        enabled: false
    cni:
      enabled: true
