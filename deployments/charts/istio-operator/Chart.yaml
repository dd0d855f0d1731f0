apiVersion: v2
name: istio-operator
description: Reconciles IstioOperator resources in the cluster
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [istio, operator, service-mesh]
