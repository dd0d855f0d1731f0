apiVersion: v2
name: istio-discovery
version: 1.0.0
