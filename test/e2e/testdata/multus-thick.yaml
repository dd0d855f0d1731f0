# Thick Multus. Its daemon runs the other plugins, with the node's root directory as its own.
apiVersion: v1
kind: ConfigMap
metadata: {name: multus, namespace: kube-system}
data:
  daemon-config.json: |
    {"multusConfigFile": "auto", "cniVersion": "0.3.1", "logToStderr": true, "chrootDir": "/host",
     "cniConfigDir": "/host/etc/cni/net.d", "multusAutoconfigDir": "/host/etc/cni/net.d", "socketDir": "/host/run/multus/"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: multus, namespace: kube-system}
spec:
  selector: {matchLabels: {app: multus}}
  template:
    metadata: {labels: {app: multus}}
    spec:
      hostNetwork: true
      hostPID: true
      serviceAccountName: multus
      initContainers:
        - name: install
          image: localhost/multus:test
          command: [sh, -ec, "cd /opt/cni/bin; busybox cp /bin/multus-shim shim.new; busybox mv shim.new multus-shim"]
          volumeMounts: [{name: bin, mountPath: /opt/cni/bin}]
      containers:
        - name: multus
          image: localhost/multus:test
          command: [/bin/multus-daemon]
          env: [{name: MULTUS_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          securityContext: {privileged: true}
          volumeMounts:
            - {name: root, mountPath: /host, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: bin, mountPath: /opt/cni/bin}
            - {name: plugins, mountPath: /usr/lib/cni, readOnly: true} # where the links in /opt/cni/bin lead
            - {name: cache, mountPath: /var/lib/cni/multus}
            - {name: config, mountPath: /etc/cni/net.d/multus.d}
      volumes:
        - {name: root, hostPath: {path: /}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        - {name: bin, hostPath: {path: /opt/cni/bin}}
        - {name: plugins, hostPath: {path: /usr/lib/cni}}
        - {name: cache, hostPath: {path: /var/lib/cni/multus, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: multus}}
