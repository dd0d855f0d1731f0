# The default components, limited to Istio's stable APIs.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
spec:
  values:
    profile: stable
