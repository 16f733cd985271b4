{{- $credentials := .Values.test.credentials }}
{{- if not (or $credentials.tlsSecret $credentials.tokenKey) }}
{{- $credentials = dict "tlsSecret" .Values.tls.existingSecret }}
{{- end }}
{{- $client := include "kvtrie.client" (list . $credentials) | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvtrie.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvtrie.pod" (list . (pick .Values "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: store-and-read
      {{- include "kvtrie.container" (list . .Values.image) | nindent 6 }}
      args:
        - bench
        - {{ include "kvtrie.address" . }}
        - --prompts=4
        - --tokens=256
        - --layers=2
        - --concurrency=1
        - --duration=100ms
        - --timeout=30s
      env: {{- toYaml $client.env | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      volumeMounts: {{- toYaml $client.volumeMounts | nindent 8 }}
  volumes: {{- toYaml $client.volumes | nindent 4 }}
