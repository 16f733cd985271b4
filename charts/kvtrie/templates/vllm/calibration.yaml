{{- define "kvtrie.calibrationPod" -}}
{{- $part := list . "calibration" }}
{{- $vllm := .Values.vllm }}
{{- $job := $vllm.calibration }}
{{- $model := include "kvtrie.modelPod" $part | fromYaml }}
{{- $client := dict "env" list "volumeMounts" list "volumes" list }}
{{- if not $vllm.profile.file }}
{{- $client = include "kvtrie.client" (list . $job.credentials) | fromYaml }}
{{- end -}}
metadata:
  labels: {{- include "kvtrie.podLabels" $part | nindent 4 }}
  annotations: {{- toYaml $job.podAnnotations | nindent 4 }}
spec:
  {{- include "kvtrie.pod" (list . $job) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: calibrate
      {{- include "kvtrie.container" (list . $vllm.image) | nindent 6 }}
      {{- if $vllm.profile.file }}
      # A profile that servers may be using is never replaced.
      command:
        - sh
        - -c
        - 'if [ -e "$0" ]; then echo "$0 exists"; else exec kvtrie calibrate --output "$0" "$@"; fi'
        - /profiles/{{ $vllm.profile.file }}
      {{- else }}
      command: [kvtrie, calibrate, {{ printf "--publish=%s" (include "kvtrie.address" .) | quote }}]
      {{- end }}
      args:
        - {{ include "kvtrie.literal" $vllm.model }}
        {{- with $job.text }}
        - {{ printf "--text=/%s/%s" (empty $job.textClaim | ternary "profiles" "text") . | include "kvtrie.literal" }}
        {{- end }}
        {{- if gt (int $job.gpus) 1 }}
        - --device=auto
        {{- end }}
        {{- with $job.extraArgs }}{{ toYaml . | nindent 8 }}{{ end }}
      env: {{- concat $client.env $model.env | toYaml | nindent 8 }}
      resources: {{- merge (deepCopy $job.resources) (dict "limits" (dict $vllm.gpuResource $job.gpus)) | toYaml | nindent 8 }}
      volumeMounts: {{- concat $client.volumeMounts $model.volumeMounts | toYaml | nindent 8 }}
  volumes: {{- concat $client.volumes $model.volumes | toYaml | nindent 4 }}
{{- end }}

{{- if .Values.vllm.calibration.enabled }}
{{- $pod := include "kvtrie.calibrationPod" . }}
# A Job's pod cannot be changed, so another pod makes another Job.
apiVersion: batch/v1
kind: Job
metadata: {{- include "kvtrie.metadata" (list . "calibration" (printf "-calibrate-%s" (sha256sum $pod | trunc 8))) | nindent 2 }}
spec:
  backoffLimit: 3
  template: {{- $pod | nindent 4 }}
{{- end }}
