{{/* A CronJob's name may have 52 characters, with its suffix. */}}
{{- define "nearside.name" -}}
{{ .Release.Name | trunc 47 | trimSuffix "-" }}
{{- end }}

{{/* For objects that have no namespace. */}}
{{- define "nearside.globalName" -}}
{{ .Release.Namespace }}.{{ include "nearside.name" . }}
{{- end }}

{{- define "nearside.labels" -}}
app.kubernetes.io/name: nearside
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "nearside.selector" -}}
{{ include "nearside.labels" . }}
app.kubernetes.io/component: proxy
{{- end }}

{{/* Takes (list ROOT SUFFIX). */}}
{{- define "nearside.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "nearside.name" $root }}{{ last . }}
  namespace: {{ $root.Release.Namespace }}
  labels:
    {{- include "nearside.labels" $root | nindent 4 }}
{{- end }}

{{- define "nearside.globalMetadata" -}}
metadata:
  name: {{ include "nearside.globalName" . }}
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
{{- end }}

{{- define "nearside.priorityClass" -}}
{{ .Values.priorityClassName | default "system-node-critical" }}
{{- end }}

{{/* src/kubernetes/node.rs names it too. */}}
{{- define "nearside.startupTaint" -}}
startup-taint.cluster-autoscaler.kubernetes.io/nearside
{{- end }}

{{- define "nearside.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "nearside.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
{{- end }}

{{- define "nearside.user" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
fsGroup: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A new profile gets a new file, so that a pod of the old version can still restart. */}}
{{- define "nearside.seccompFile" -}}
{{ .Files.Get "files/seccomp.json" | sha256sum | trunc 12 }}.json
{{- end }}

{{- define "nearside.folderMounts" -}}
- {name: state, mountPath: /var/lib/nearside}
- {name: socket, mountPath: /run/nearside}
{{- range $index, $_ := .Values.hostPaths.cache }}
- {name: cache-{{ $index }}, mountPath: /var/cache/nearside/{{ $index }}}
{{- end }}
{{- end }}

{{- define "nearside.config" -}}
{{- /* A blank table or list is left out, so that it cannot replace what the chart adds. */}}
{{- $config := dict }}
{{- range $key, $value := .Values.config }}
  {{- if not (kindIs "invalid" $value) }}{{- $_ := set $config $key (deepCopy $value) }}{{- end }}
{{- end }}
{{- with .Values.datasets }}{{- $_ := set $config "datasets" (concat . ($config.datasets | default list)) }}{{- end }}
{{- range $config.identity }}
  {{- if hasKey . "secret_key" }}
    {{- fail "config.identity: a secret_key would be stored in a ConfigMap. Put it in the Secret that secrets.files names, and use secret_key_file" }}
  {{- end }}
{{- end }}
{{- if or $config.listen $config.admin $config.state_dir $config.socket (dig "cache" "dirs" nil $config) (dig "cluster" "listen" nil $config) }}
  {{- fail "config: the chart sets listen, admin, state_dir, socket, cache.dirs and cluster.listen. Use the values under network and hostPaths" }}
{{- end }}
{{- $dirs := list }}
{{- range $index, $_ := .Values.hostPaths.cache }}
  {{- $dirs = append $dirs (printf "/var/cache/nearside/%d" $index) }}
{{- end }}
{{- with .Values.network }}
{{- $own := dict
  "listen" (printf "%s:%v" (eq .mode "hostNetwork" | ternary "127.0.0.1" .bindAddress) .ports.s3)
  "admin" (printf "%s:%v" .bindAddress .ports.admin)
  "shutdown_grace" (printf "%ds" (sub $.Values.terminationGracePeriodSeconds 20))
  "state_dir" "/var/lib/nearside"
  "socket" "/run/nearside/nearside.sock"
  "cache" (dict "dirs" $dirs)
  "cluster" (dict
    "listen" (printf "%s:%v" .bindAddress .ports.peer)
    "peers" (list (printf "dns:%s-peers.%s.svc:%v" (include "nearside.name" $) $.Release.Namespace .ports.peer))
    "secret_file" "/etc/nearside/cluster/secret")
  "kubernetes" (dict "service_account_dir" "/var/run/secrets/kubernetes.io/serviceaccount")
}}
{{- /* Helm reads every number as a float, which TOML would write as 4.0. */}}
{{- with $config.threads }}{{- $_ := set $config "threads" (int .) }}{{- end }}
{{- range $rule := $config.rule }}
{{- if hasKey $rule "stage_copies" }}{{- $_ := set $rule "stage_copies" (int $rule.stage_copies) }}{{- end }}
{{- end }}
{{- mergeOverwrite $own $config | toToml | trim }}
{{- end }}
{{- end }}
