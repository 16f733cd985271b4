{{/* The file for --config. JSON's strings, numbers and booleans are also TOML's. */}}
{{- define "kvtrie.config" -}}
{{- $name := include "kvtrie.fullname" . }}
{{- /* The cluster's name keeps apart two releases whose pods come to swap addresses. */}}
{{- $settings := dict
  "listen" "0.0.0.0:7420"
  "health-listen" "0.0.0.0:7421"
  "metrics-listen" "0.0.0.0:9420"
  "cluster" (printf "%s.%s" $name .Release.Namespace)
  "peers-dns" (printf "%s-nodes.%s:7420" $name (include "kvtrie.domain" .))
  "replicas" (.Values.cache.copies | default 2)
  "memory" (printf "%sMiB" (include "kvtrie.mebibytes" .Values.cache.memory))
  "policy" .Values.cache.policy
  "direct-connections" .Values.cache.directConnections
  "stop-hand-over" (printf "%ss" (include "kvtrie.handOverSeconds" .))
  "stop-refill" (printf "%ds" (int .Values.shutdown.refillSeconds))
  "stop-grace" (printf "%ds" (int .Values.shutdown.graceSeconds))
  "log-format" .Values.log.format
  "log-level" .Values.log.level }}
{{- with .Values.cache.ttl }}
{{- $_ := set $settings "ttl" . }}
{{- end }}
{{- if .Values.persistence.enabled }}
{{- /* Not the volume's root, whose lost+found would make it a stranger's folder. */}}
{{- $folders := list }}
{{- range include "kvtrie.drives" . | fromJsonArray }}
{{- $folders = append $folders (printf "%s/data" .mountPath) }}
{{- end }}
{{- $_ := set $settings "data-dir" $folders }}
{{- $_ := set $settings "disk" (printf "%dMiB" (mul (include "kvtrie.diskLimit" .) (len $folders))) }}
{{- if .Values.persistence.keySecret }}
{{- $_ := set $settings "disk-key" "/etc/kvtrie/disk/disk.key" }}
{{- end }}
{{- if .Values.persistence.allowMissingDrives }}
{{- $_ := set $settings "allow-missing-drives" true }}
{{- end }}
{{- $_ := set $settings "member-timeout" "60s" }}
{{- end }}
{{- if .Values.tls.existingSecret }}
{{- $_ := set $settings "tls-cert" "/etc/kvtrie/tls/tls.crt" }}
{{- $_ := set $settings "tls-key" "/etc/kvtrie/tls/tls.key" }}
{{- $_ := set $settings "tls-ca" "/etc/kvtrie/tls/ca.crt" }}
{{- $_ := set $settings "tls-server-name" (include "kvtrie.serverName" .) }}
{{- if .Values.tls.allowPlaintextUcx }}
{{- $_ := set $settings "allow-plaintext-ucx" true }}
{{- end }}
{{- else }}
{{- $_ := set $settings "allow-anonymous" true }}
{{- end }}
{{- if .Values.tenants }}
{{- $_ := set $settings "tenants" "/etc/kvtrie/config/tenants.toml" }}
{{- end }}
{{- range $key, $value := mergeOverwrite $settings .Values.extraConfig }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* The mounts of a node's claims. */}}
{{- define "kvtrie.drives" -}}
{{- $mounts := list }}
{{- range $index := until (.Values.persistence.enabled | ternary (int (.Values.persistence.drives | default 1)) 0) }}
{{- $suffix := eq $index 0 | ternary "" (printf "-%d" $index) }}
{{- $mounts = append $mounts (dict "name" (printf "data%s" $suffix) "mountPath" (printf "/var/lib/kvtrie%s" $suffix)) }}
{{- end }}
{{- toJson $mounts }}
{{- end }}

{{- define "kvtrie.tenants" -}}
{{- range $name, $tenant := .Values.tenants }}
[tenants.{{ toJson $name }}]
{{- with $tenant.quota }}
quota = {{ toJson . }}
{{- end }}
callers = [
{{- range $tenant.callers }}
{{- if .certificate }}
  { certificate = {{ toJson .certificate }}, rights = {{ toJson .rights }} },
{{- else }}
  { token_file = "/etc/kvtrie/tokens/{{ .tokenKey }}", rights = {{ toJson .rights }} },
{{- end }}
{{- end }}
]
{{- end }}
{{- end }}
