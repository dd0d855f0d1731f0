# What an example saves from a cluster: istiod's two ConfigMaps, cut down to the settings that matter to it.
apiVersion: v1
kind: ConfigMap
metadata: {name: istio, namespace: istio-system}
data:
  mesh: "{}"
---
apiVersion: v1
kind: ConfigMap
metadata: {name: istio-sidecar-injector, namespace: istio-system}
data:
  values: '{"pilot": {"cni": {"enabled": true}}, "global": {"proxy": {"includeIPRanges": "*", "excludeIPRanges": "192.0.2.0/24"}}}'
