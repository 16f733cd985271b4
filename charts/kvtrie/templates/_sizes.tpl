{{/* The whole MiB in a quantity. The schema has checked its form. */}}
{{- define "kvtrie.mebibytes" -}}
{{- $text := kindIs "string" . | ternary . (int64 . | toString) }}
{{- $unit := regexFind "[A-Za-z]*$" $text }}
{{- $bytes := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- div (mulf (trimSuffix $unit $text) (get $bytes $unit) | int64) 1048576 }}
{{- end }}

{{/* In MiB: the cache, the first bytes of its connections, gRPC's quota, and the program with its calls. docs/kubernetes.md has the measurement. */}}
{{- define "kvtrie.podMemory" -}}
{{- add (include "kvtrie.mebibytes" .Values.cache.memory) 96 256 1024 }}
{{- end }}

{{/* Of each claim, in MiB. */}}
{{- define "kvtrie.diskLimit" -}}
{{- with .Values.persistence.limit }}
{{- include "kvtrie.mebibytes" . }}
{{- else }}
{{- div (mul (include "kvtrie.mebibytes" .Values.persistence.size) 9) 10 }}
{{- end }}
{{- end }}

{{/* By default, time to move all of memory at a little under the default move-rate. A node leaves when it is done. */}}
{{- define "kvtrie.handOverSeconds" -}}
{{- if kindIs "invalid" .Values.shutdown.handOverSeconds }}
{{- .Values.persistence.enabled | ternary 0 (max 60 (div (include "kvtrie.mebibytes" .Values.cache.memory) 90)) }}
{{- else }}
{{- int .Values.shutdown.handOverSeconds }}
{{- end }}
{{- end }}

{{/* The nodes' resources. A request that is given stands, so Kubernetes needs a limit that is no lower. */}}
{{- define "kvtrie.nodeResources" -}}
{{- $needed := include "kvtrie.podMemory" . }}
{{- $memory := printf "%sMi" $needed }}
{{- $request := dig "requests" "memory" $memory .Values.resources }}
{{- $limits := dict "memory" (gt (include "kvtrie.mebibytes" $request | int) (int $needed) | ternary $request $memory) }}
{{- if .Values.rdma.enabled }}{{ $_ := set $limits .Values.rdma.resource 1 }}{{ end }}
{{- merge (deepCopy .Values.resources) (dict "requests" (dict "memory" $memory) "limits" $limits) | toYaml }}
{{- end }}
