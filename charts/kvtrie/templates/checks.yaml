{{- /* Combinations that the schema cannot refuse in plain words. This file makes no object. */}}
{{- $v := .Values }}
{{- $memory := include "kvtrie.mebibytes" $v.cache.memory | int }}

{{- if not (regexMatch "^[a-z]" (include "kvtrie.fullname" .)) }}
{{- fail "The name of a Service must start with a letter. Give the release or fullnameOverride such a name." }}
{{- end }}

{{- if lt $memory 4 }}
{{- fail "cache.memory must be at least 4Mi. Does it lack a unit?" }}
{{- end }}
{{- with dig "limits" "memory" "" $v.resources }}
{{- $needed := include "kvtrie.podMemory" $ | int }}
{{- if lt (include "kvtrie.mebibytes" . | int) $needed }}
{{- fail (printf "A cache.memory of %v needs a memory limit of %dMi, and resources.limits.memory is %v. Remove that limit, raise it, or lower cache.memory." $v.cache.memory $needed .) }}
{{- end }}
{{- end }}
{{- if $v.persistence.enabled }}
{{- $disk := include "kvtrie.diskLimit" . | int }}
{{- if gt (mul $disk 100) (mul (include "kvtrie.mebibytes" $v.persistence.size) 95) }}
{{- fail (printf "A persistence.limit of %v does not fit a volume of %v, whose file system needs 5%%. Remove that limit, lower it, or raise persistence.size." $v.persistence.limit $v.persistence.size) }}
{{- end }}
{{- $all := mul $disk (include "kvtrie.drives" . | fromJsonArray | len) }}
{{- if or (lt $disk 8) (lt $all $memory) }}
{{- fail (printf "A cache.memory of %v is too large for the %dMi that the node may use of its volume, since the disk sets its capacity. Raise persistence.size or persistence.limit, lower cache.memory, or turn persistence off." $v.cache.memory $all) }}
{{- end }}
{{- else if $v.persistence.keySecret }}
{{- fail "persistence.keySecret encrypts the disk tier, which is off. Set persistence.enabled=true, or remove the key." }}
{{- end }}
{{- if gt (int $v.cache.copies) (int $v.replicaCount) }}
{{- fail (printf "cache.copies is %v, and there are only %v nodes. Lower it, or raise replicaCount." $v.cache.copies $v.replicaCount) }}
{{- end }}

{{- if not (or $v.tls.existingSecret $v.allowAnonymous) }}
{{- fail "KV reveals its prompts. Set tls.existingSecret, or set allowAnonymous=true to let in whoever reaches the pods." }}
{{- end }}
{{- if and $v.tls.existingSecret $v.allowAnonymous }}
{{- fail "With tls.existingSecret every caller is authenticated. Remove allowAnonymous." }}
{{- end }}
{{- if and $v.tenants (not $v.tls.existingSecret) }}
{{- fail "tenants need TLS. Set tls.existingSecret." }}
{{- end }}

{{- $quotas := 0.0 }}
{{- $sharesTheRest := false }}
{{- $callers := list }}
{{- $tokenKeys := list }}
{{- range $name, $tenant := $v.tenants }}
{{- $quotas = addf $quotas ($tenant.quota | default "0" | trimSuffix "%") }}
{{- $sharesTheRest = or $sharesTheRest (not $tenant.quota) }}
{{- range $tenant.callers }}
{{- if eq (empty .certificate) (empty .tokenKey) }}
{{- fail (printf "Give each caller of the tenant %s either a certificate or a tokenKey." $name) }}
{{- end }}
{{- $caller := empty .certificate | ternary (print "tokenKey " .tokenKey) (print "certificate " .certificate) }}
{{- if has $caller $callers }}
{{- fail (printf "Two callers have the %s. Give each its own." $caller) }}
{{- end }}
{{- $callers = append $callers $caller }}
{{- if eq (.certificate | default "" | lower) (include "kvtrie.serverName" $) }}
{{- fail (printf "A certificate for %s counts as a node. Give the caller of the tenant %s another name." .certificate $name) }}
{{- end }}
{{- $tokenKeys = append $tokenKeys .tokenKey | compact }}
{{- end }}
{{- end }}
{{- if gt $quotas 100.0 }}
{{- fail (printf "The tenants' quotas add up to %v%%. Lower them to 100%% in all." $quotas) }}
{{- end }}
{{- if and $sharesTheRest (eq $quotas 100.0) }}
{{- fail "The quotas leave nothing for the tenants that have none. Lower them, or give each tenant one." }}
{{- end }}
{{- if and $tokenKeys (not $v.tokensSecret) }}
{{- fail "A caller has a tokenKey. Set tokensSecret to the Secret that holds it." }}
{{- end }}
{{- $publishes := and $v.vllm.enabled $v.vllm.calibration.enabled (not $v.vllm.profile.file) }}
{{- $clients := set (pick $v "test" "vllm") "vllm.calibration" (dict "enabled" $publishes "credentials" $v.vllm.calibration.credentials) }}
{{- range $name, $client := $clients }}
{{- with $client.credentials }}
{{- if and .tlsSecret .tokenKey }}
{{- fail (printf "Give %s.credentials either a tlsSecret or a tokenKey." $name) }}
{{- end }}
{{- if and .tlsSecret (not $v.tls.existingSecret) }}
{{- fail (printf "%s.credentials need TLS. Set tls.existingSecret." $name) }}
{{- end }}
{{- if and .tokenKey (not (has .tokenKey $tokenKeys)) }}
{{- fail (printf "No caller has the tokenKey %s of %s.credentials. Add one to tenants." .tokenKey $name) }}
{{- end }}
{{- if and (or $client.enabled (and (eq $name "test") $v.tenants)) $v.tls.existingSecret (not (or .tlsSecret .tokenKey)) }}
{{- fail (printf "The nodes would refuse the %s pods. Set %s.credentials.tlsSecret, or with tenants %s.credentials.tokenKey." $name $name $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $v.rdma.enabled (not (and $v.rdma.resource $v.rdma.devices)) }}
{{- fail "Set rdma.resource to the device plugin's resource, such as rdma/hca, and rdma.devices, such as mlx5_0:1." }}
{{- end }}
{{- if $v.rdma.enabled }}
{{- if not $v.cache.directConnections }}
{{- fail "RDMA needs direct connections. Raise cache.directConnections." }}
{{- end }}
{{- if and $v.tls.existingSecret (not $v.tls.allowPlaintextUcx) }}
{{- fail "RDMA goes around TLS. Set tls.allowPlaintextUcx=true, or turn rdma off." }}
{{- end }}
{{- end }}

{{- range $key, $_ := $v.extraConfig }}
{{- if not (has $key (list "member-timeout" "move-rate" "weight")) }}
{{- fail (printf "extraConfig takes member-timeout, move-rate and weight, and the chart sets the rest from its own values. Remove %s from it." $key) }}
{{- end }}
{{- end }}
{{- if and $v.monitoring.prometheusRule.enabled (not $v.monitoring.serviceMonitor.enabled) }}
{{- fail "The alerts read the job that the ServiceMonitor makes. Set monitoring.serviceMonitor.enabled=true." }}
{{- end }}
{{- if and $v.monitoring.serviceMonitor.enabled $v.networkPolicy.enabled (not $v.networkPolicy.monitoring) }}
{{- fail "The NetworkPolicy would keep Prometheus out. List its namespace or its pods in networkPolicy.monitoring." }}
{{- end }}

{{- with $v.vllm }}
{{- if and .calibration.enabled (not .enabled) }}
{{- fail "The calibration is for vllm.model. Set vllm.enabled=true." }}
{{- end }}
{{- if .enabled }}
{{- if not .model }}
{{- fail "Set vllm.model to a Hugging Face name or a folder." }}
{{- end }}
{{- if and $v.tls.existingSecret (eq .credentials.tlsSecret $v.tls.existingSecret) }}
{{- fail "The nodes' certificate has every right. Give vllm.credentials.tlsSecret a Secret of its own." }}
{{- end }}
{{- if ne (empty .profile.existingClaim) (empty .profile.file) }}
{{- fail "For a profile in a file, set both vllm.profile.existingClaim and vllm.profile.file. For the published one, set neither." }}
{{- end }}
{{- if and .calibration.enabled .calibration.text (not (or .calibration.textClaim .profile.existingClaim)) }}
{{- fail "The calibration's text needs a claim to lie in. Set vllm.calibration.textClaim." }}
{{- end }}
{{- if and .calibration.existingClaim (eq .calibration.existingClaim .profile.existingClaim) }}
{{- fail "The calibration's work holds KV of its text. Give vllm.calibration.existingClaim a claim that the servers do not mount." }}
{{- end }}
{{- if eq (empty .apiKeySecret) (not .proxy.allowAnonymous) }}
{{- fail "Every pod of the cluster reaches the proxy. Set either vllm.apiKeySecret, or vllm.proxy.allowAnonymous=true." }}
{{- end }}
{{- end }}
{{- end }}
