apiVersion: v2
name: cni
description: A stand-in for Istio's own chart in sidecar mode, with the objects, settings and privileges that it renders by default
version: 1.32.0
appVersion: 1.32.0
