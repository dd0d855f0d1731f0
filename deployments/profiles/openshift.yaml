# The default components and the CNI, which OpenShift runs through Multus.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
spec:
  components:
    cni:
      enabled: true
      namespace: kube-system
  values:
    profile: openshift
