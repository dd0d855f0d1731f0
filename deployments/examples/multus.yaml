# The CNI as a network of its own, which Multus calls for each mesh pod.
apiVersion: install.istio.io/v1alpha1
kind: IstioOperator
metadata:
  name: mesh
  namespace: istio-system
spec:
  profile: cni
  components:
    cni:
      namespace: kube-system
  values:
    cni:
      chained: false
      provider: multus
      cniConfDir: /etc/cni/multus/net.d
      cniConfFileName: istio-cni.conf
