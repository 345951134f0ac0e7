{{- $name := include "nearside.name" . }}
{{- $mode := .Values.network.mode }}
{{- $ports := .Values.network.ports }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "nearside.metadata" (list . "") }}
spec:
  selector:
    matchLabels:
      {{- include "nearside.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      {{- if eq $mode "service" }}
      # The new pod serves before the old one stops.
      maxSurge: {{ .Values.updateAtOnce }}
      maxUnavailable: 0
      {{- else }}
      # Two pods cannot have one port of the host: a second would never be scheduled, and the update would never end.
      maxSurge: 0
      maxUnavailable: {{ .Values.updateAtOnce }}
      {{- end }}
  template:
    metadata:
      labels:
        {{- include "nearside.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "nearside.config" . | sha256sum }}
        # Jobs that are being evicted still write their last checkpoint through nearside.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ include "nearside.priorityClass" . }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      # A Service named nearside would set NEARSIDE_* variables.
      enableServiceLinks: false
      {{- if eq $mode "hostNetwork" }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- range $key, $value := pick .Values "nodeSelector" "affinity" }}
      {{- with $value }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      tolerations:
        - {key: {{ include "nearside.startupTaint" . }}, operator: Exists}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        {{- include "nearside.user" . | nindent 8 }}
      initContainers:
        {{- if not .Values.hostPaths.cacheOnRootDisk }}
        # A cache that filled the root disk would make the kubelet evict jobs. The mount table gives each folder's path
        # within its own file system, and only on the root disk is that the whole of the host's path.
        - name: check-disks
          {{- include "nearside.image" . | nindent 10 }}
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
            {{- range $index, $path := .Values.hostPaths.cache }}
            - {{ clean $path | quote }}
            - /var/cache/nearside/{{ $index }}
            {{- end }}
          securityContext:
            {{- include "nearside.confined" . | nindent 12 }}
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- include "nearside.folderMounts" . | nindent 12 }}
        {{- end }}
        # The kubelet makes host folders for root, and fsGroup does not apply to them.
        - name: own-folders
          {{- include "nearside.image" . | nindent 10 }}
          command:
            - chown
            - "65532:65532"
            - /var/lib/nearside
            - /run/nearside
            {{- range $index, $_ := .Values.hostPaths.cache }}
            - /var/cache/nearside/{{ $index }}
            {{- end }}
          securityContext:
            {{- include "nearside.confined" . | nindent 12 }}
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            {{- include "nearside.folderMounts" . | nindent 12 }}
        {{- if .Values.seccomp.ioUring }}
        - name: install-seccomp-profile
          {{- include "nearside.image" . | nindent 10 }}
          command: [install, --mode=0644, /etc/nearside/seccomp/seccomp.json, /host/seccomp/{{ include "nearside.seccompFile" . }}]
          securityContext:
            {{- include "nearside.confined" . | nindent 12 }}
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: seccomp, mountPath: /etc/nearside/seccomp, readOnly: true}
            - {name: host-seccomp, mountPath: /host/seccomp}
        {{- end }}
      containers:
        - name: nearside
          {{- include "nearside.image" . | nindent 10 }}
          args: [serve, --take-over]
          env:
            # A variable and not a flag, so that `kubectl exec ... nearside doctor` finds the file too.
            - {name: NEARSIDE_CONFIG, value: /etc/nearside/config/nearside.toml}
            - name: NEARSIDE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NEARSIDE_CLUSTER_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.secrets.env }}
          envFrom:
            - secretRef: {name: {{ . }}}
          {{- end }}
          ports:
            - {name: s3, containerPort: {{ $ports.s3 }}{{ if eq $mode "hostPort" }}, hostPort: {{ $ports.s3 }}{{ end }}}
            - {name: admin, containerPort: {{ $ports.admin }}}
            - {name: peer, containerPort: {{ $ports.peer }}}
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
          {{- if eq $mode "service" }}
          lifecycle:
            # Connections keep coming until kube-proxy has heard that the pod is going.
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "nearside.confined" . | nindent 12 }}
            capabilities: {drop: [ALL]}
            {{- if .Values.seccomp.ioUring }}
            seccompProfile: {type: Localhost, localhostProfile: nearside/{{ include "nearside.seccompFile" . }}}
            {{- end }}
          volumeMounts:
            {{- include "nearside.folderMounts" . | nindent 12 }}
            {{- range $index, $_ := .Values.hostPaths.cache }}
            # Jobs get descriptors of blocks from here, so that none can write through them.
            - {name: cache-{{ $index }}, mountPath: /var/cache/nearside/{{ $index }}/read-only, readOnly: true}
            {{- end }}
            - {name: config, mountPath: /etc/nearside/config, readOnly: true}
            - {name: cluster-secret, mountPath: /etc/nearside/cluster, readOnly: true}
            {{- if .Values.secrets.files }}
            - {name: secrets, mountPath: /etc/nearside/secrets, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          hostPath: {path: {{ quote .Values.hostPaths.state }}, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: {{ quote .Values.hostPaths.socket }}, type: DirectoryOrCreate}
        {{- range $index, $path := .Values.hostPaths.cache }}
        - name: cache-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        - name: config
          configMap: {name: {{ $name }}}
        - name: cluster-secret
          secret: {secretName: {{ .Values.secrets.cluster | default (printf "%s-cluster" $name) }}, defaultMode: 0440}
        {{- with .Values.secrets.files }}
        - name: secrets
          secret: {secretName: {{ . }}, defaultMode: 0440}
        {{- end }}
        {{- if .Values.seccomp.ioUring }}
        - name: seccomp
          configMap: {name: {{ $name }}-seccomp}
        - name: host-seccomp
          hostPath: {path: {{ printf "%s/seccomp/nearside" .Values.seccomp.kubeletRoot | quote }}, type: DirectoryOrCreate}
        {{- end }}
