# The default components, with Istio's experimental features.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
spec:
  values:
    profile: preview
