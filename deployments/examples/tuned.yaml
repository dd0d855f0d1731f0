# The agent's pods changed through k8s settings and, where there is no setting, an overlay.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  name: mesh
  namespace: istio-system
spec:
  profile: cni
  components:
    cni:
      k8s:
        nodeSelector:
          example.com/mesh: "true"
        resources:
          limits: {memory: 200Mi}
        strategy:
          rollingUpdate: {maxUnavailable: 10%}
        overlays:
          - kind: DaemonSet
            name: istio-cni-node
            patches:
              - path: spec.minReadySeconds
                value: 10
              - path: metadata.labels.example\.com/team
                value: network
  values:
    cni:
      backend: nftables
