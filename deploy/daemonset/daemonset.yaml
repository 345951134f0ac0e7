# Rendered from deploy/helm by deploy/render.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearside
  namespace: nearside
  labels:
    app.kubernetes.io/name: nearside
    app.kubernetes.io/instance: nearside
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nearside
      app.kubernetes.io/instance: nearside
      app.kubernetes.io/component: proxy
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The new pod serves before the old one stops.
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearside
        app.kubernetes.io/instance: nearside
        app.kubernetes.io/component: proxy
      annotations:
        # Jobs that are being evicted still write their last checkpoint through nearside.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      serviceAccountName: nearside
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 900
      # A Service named nearside would set NEARSIDE_* variables.
      enableServiceLinks: false
      tolerations:
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/nearside, operator: Exists}
        - key: nvidia.com/gpu
          operator: Exists
        - key: amd.com/gpu
          operator: Exists
        - key: aws.amazon.com/neuron
          operator: Exists
        - key: google.com/tpu
          operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # A cache that filled the root disk would make the kubelet evict jobs. The mount table gives each folder's path
        # within its own file system, and only on the root disk is that the whole of the host's path.
        - name: check-disks
          image: registry.example.com/nearside:0.1.0
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - |
              while [ $# -gt 0 ]; do
                if grep -qF "$1 $2 " /proc/self/mountinfo; then
                  echo "$1 is on the root disk. Mount its disk, or set hostPaths.cacheOnRootDisk." >&2
                  exit 1
                fi
                shift 2
              done
            - check-disks
            - "/mnt/nvme0/nearside"
            - /var/cache/nearside/0
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/nearside}
            - {name: socket, mountPath: /run/nearside}
            - {name: cache-0, mountPath: /var/cache/nearside/0}
        # The kubelet makes host folders for root, and fsGroup does not apply to them.
        - name: own-folders
          image: registry.example.com/nearside:0.1.0
          imagePullPolicy: IfNotPresent
          command:
            - chown
            - "65532:65532"
            - /var/lib/nearside
            - /run/nearside
            - /var/cache/nearside/0
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/nearside}
            - {name: socket, mountPath: /run/nearside}
            - {name: cache-0, mountPath: /var/cache/nearside/0}
        - name: install-seccomp-profile
          image: registry.example.com/nearside:0.1.0
          imagePullPolicy: IfNotPresent
          command: [install, --mode=0644, /etc/nearside/seccomp/seccomp.json, /host/seccomp/9670e883e485.json]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: seccomp, mountPath: /etc/nearside/seccomp, readOnly: true}
            - {name: host-seccomp, mountPath: /host/seccomp}
      containers:
        - name: nearside
          image: registry.example.com/nearside:0.1.0
          imagePullPolicy: IfNotPresent
          args: [serve, --take-over]
          env:
            # A variable and not a flag, so that `kubectl exec ... nearside doctor` finds the file too.
            - {name: NEARSIDE_CONFIG, value: /etc/nearside/config/nearside.toml}
            - name: NEARSIDE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NEARSIDE_CLUSTER_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: s3, containerPort: 7373}
            - {name: admin, containerPort: 7374}
            - {name: peer, containerPort: 7375}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 300
          # Patient on a busy node: while the pod is not ready, the node's jobs have no endpoint at all.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Connections keep coming until kube-proxy has heard that the pod is going.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests:
              cpu: 100m
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: Localhost, localhostProfile: nearside/9670e883e485.json}
          volumeMounts:
            - {name: state, mountPath: /var/lib/nearside}
            - {name: socket, mountPath: /run/nearside}
            - {name: cache-0, mountPath: /var/cache/nearside/0}
            # Jobs get descriptors of blocks from here, so that none can write through them.
            - {name: cache-0, mountPath: /var/cache/nearside/0/read-only, readOnly: true}
            - {name: config, mountPath: /etc/nearside/config, readOnly: true}
            - {name: cluster-secret, mountPath: /etc/nearside/cluster, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: "/var/lib/nearside", type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: "/run/nearside", type: DirectoryOrCreate}
        - name: cache-0
          hostPath: {path: "/mnt/nvme0/nearside", type: DirectoryOrCreate}
        - name: config
          configMap: {name: nearside}
        - name: cluster-secret
          secret: {secretName: nearside-cluster, defaultMode: 0440}
        - name: seccomp
          configMap: {name: nearside-seccomp}
        - name: host-seccomp
          hostPath: {path: "/var/lib/kubelet/seccomp/nearside", type: DirectoryOrCreate}
