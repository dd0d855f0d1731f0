# The shop's cart.
apiVersion: v1
kind: Service
metadata:
  name: cart
spec:
  ports:
    - port: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cart
  namespace: shop
spec:
  selector:
    matchLabels: {app: cart}
  template:
    metadata:
      labels: {app: cart}
      annotations:
        traffic.sidecar.istio.io/excludeInboundPorts: "9090, 9091" # metrics
        traffic.sidecar.istio.io/excludeOutboundPorts: 5432
    spec:
      initContainers:
        - name: migrate
          image: registry.example.com/cart:1
      containers:
        - name: cart
          image: registry.example.com/cart:1
        - name: istio-proxy
          image: registry.example.com/proxy:1
          resources:
            requests: {cpu: 10m}
