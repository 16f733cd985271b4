{{/* The `env`, `volumeMounts` and `volumes` of a pod that loads the model. Takes the root context and its component. */}}
{{- define "kvtrie.modelPod" -}}
{{- $calibrates := eq (last .) "calibration" }}
{{- with (first .).Values.vllm }}
{{- $workClaim := and $calibrates .calibration.existingClaim }}
{{- $textClaim := and $calibrates .calibration.textClaim }}
env:
  - {name: HOME, value: /home/kvtrie}
  {{- if $workClaim }}
  - {name: KVTRIE_CACHE_DIR, value: /var/cache/kvtrie}
  {{- end }}
  {{- with .huggingFaceSecret }}
  - name: HF_TOKEN
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
  {{- end }}
  {{- with .extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: home, mountPath: /home/kvtrie}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  {{- if $textClaim }}
  - {name: text, mountPath: /text, readOnly: true}
  {{- end }}
  {{- if and $calibrates .profile.file }}
  - {name: profiles, mountPath: /profiles}
  {{- else if .profile.file }}
  # Only the profile, since the claim also holds the calibration's text.
  - {name: profiles, mountPath: /profiles/{{ .profile.file }}, subPath: {{ quote .profile.file }}, readOnly: true}
  {{- end }}
  {{- if $workClaim }}
  - {name: work, mountPath: /var/cache/kvtrie}
  {{- end }}
  {{- with .extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
volumes:
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ toJson .sharedMemory }}}}
  {{- if .profile.file }}
  - {name: profiles, persistentVolumeClaim: {claimName: {{ quote .profile.existingClaim }}}}
  {{- end }}
  {{- with $textClaim }}
  - {name: text, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
  {{- end }}
  {{- with $workClaim }}
  - {name: work, persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- end }}
  {{- with .extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- end }}

{{/* The `env` that gives a server or the proxy the API key. Takes the root context. */}}
{{- define "kvtrie.apiKey" -}}
{{- with .Values.vllm.apiKeySecret -}}
- name: VLLM_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}
{{- else -}}
[]
{{- end }}
{{- end }}

{{/* For --kv-transfer-config. Takes the root context and a pool's name. */}}
{{- define "kvtrie.transferConfig" -}}
{{- $root := first . }}
{{- $settings := set (deepCopy $root.Values.vllm.connector) "address" (include "kvtrie.address" $root) }}
{{- with $root.Values.vllm.profile.file }}{{ $_ := set $settings "profile" (printf "/profiles/%s" .) }}{{ end }}
{{- if $root.Values.rdma.enabled }}{{ $_ := merge $settings (dict "transport" "ucx") }}{{ end }}
{{- toJson (dict
  "kv_connector" "KVTrieConnector"
  "kv_connector_module_path" "kvtrie.vllm"
  "kv_role" (eq (last .) "prefill" | ternary "kv_producer" "kv_consumer")
  "kv_connector_extra_config" $settings) }}
{{- end }}
