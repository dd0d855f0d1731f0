apiVersion: v2
name: istio-operator
description: Reconciles IstioOperator resources in the cluster
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [istio, operator, service-mesh]
