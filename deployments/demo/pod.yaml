# An injected pod. Edit the annotations and run `make demo` again, or name another: make demo POD=mine.yaml
# In the demo, 198.51.100.0/24 is the cluster's services and 203.0.113.0/24 is the world outside.
apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: shop
  annotations:
    sidecar.istio.io/status: "{}"
    traffic.sidecar.istio.io/excludeOutboundPorts: "5432"
    traffic.sidecar.istio.io/excludeOutboundIPRanges: 203.0.113.0/24
    traffic.sidecar.istio.io/excludeInboundPorts: "9090"
spec:
  containers:
    - name: app
      image: app
    - name: istio-proxy
      image: proxy
      args: [proxy, sidecar]
      securityContext: {runAsUser: 1337, runAsGroup: 1337}
