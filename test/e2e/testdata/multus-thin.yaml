# Thin Multus with its default flags.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: multus, namespace: kube-system}
spec:
  selector: {matchLabels: {app: multus}}
  template:
    metadata: {labels: {app: multus}}
    spec:
      hostNetwork: true
      serviceAccountName: multus
      containers:
        - name: multus
          image: localhost/multus:test
          command: [/bin/thin_entrypoint]
          volumeMounts:
            - {name: net, mountPath: /host/etc/cni/net.d}
            - {name: bin, mountPath: /host/opt/cni/bin}
      volumes:
        - {name: net, hostPath: {path: /etc/cni/net.d}}
        - {name: bin, hostPath: {path: /opt/cni/bin}}
