apiVersion: v2
# Istio's chart has this name, and so a release of it can be upgraded to this one.
name: cni
description: Captures the traffic of a service mesh's pods on every node, without privileged init containers
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [istio, cni, service-mesh]
