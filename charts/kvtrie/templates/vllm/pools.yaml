{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $client := include "kvtrie.client" (list . $vllm.credentials) | fromYaml }}
{{- range $role, $pool := pick $vllm "prefill" "decode" }}
{{- $part := list $ $role }}
{{- $model := include "kvtrie.modelPod" $part | fromYaml }}
{{- $limits := dict $vllm.gpuResource $pool.gpus }}
{{- if $.Values.rdma.enabled }}{{ $_ := set $limits $.Values.rdma.resource 1 }}{{ end }}
---
# The proxy chooses among the servers itself, and finds their addresses by this name.
apiVersion: v1
kind: Service
metadata: {{- include "kvtrie.metadata" (list $ $role (printf "-%s" $role) (dict "kvtrie/metrics" "true")) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvtrie.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvtrie.metadata" (list $ $role (printf "-%s" $role)) | nindent 2 }}
spec:
  serviceName: {{ include "kvtrie.fullname" $ }}-{{ $role }}
  replicas: {{ $pool.replicaCount }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "kvtrie.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvtrie.podLabels" $part | nindent 8 }}
      annotations: {{- toYaml $pool.podAnnotations | nindent 8 }}
    spec:
      {{- include "kvtrie.pod" (list $ $pool) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $vllm.shutdownSeconds 10 }}
      {{- with $vllm.profile.file }}
      initContainers:
        - name: await-profile
          {{- include "kvtrie.container" (list $ $vllm.image) | nindent 10 }}
          command: [sh, -c, 'echo "waiting for $0"; until [ -e "$0" ]; do sleep 5; done', /profiles/{{ . }}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: profiles, mountPath: /profiles, readOnly: true}
      {{- end }}
      containers:
        - name: vllm
          {{- include "kvtrie.container" (list $ $vllm.image) | nindent 10 }}
          command: [vllm, serve]
          args:
            - {{ include "kvtrie.literal" $vllm.model }}
            - --port=8000
            - --shutdown-timeout={{ int $vllm.shutdownSeconds }}
            - --tensor-parallel-size={{ $pool.gpus }}
            - --kv-transfer-config
            - {{ include "kvtrie.transferConfig" $part | include "kvtrie.literal" }}
            {{- with $pool.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env: {{- concat $client.env (include "kvtrie.apiKey" $ | fromYamlArray) $model.env | toYaml | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {port: http, path: /health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add $vllm.startupSeconds 9) 10 }}
          readinessProbe:
            httpGet: {port: http, path: /health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: http, path: /health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- merge (deepCopy $pool.resources) (dict "limits" $limits) | toYaml | nindent 12 }}
          volumeMounts: {{- concat $client.volumeMounts $model.volumeMounts | toYaml | nindent 12 }}
      volumes: {{- concat $client.volumes $model.volumes | toYaml | nindent 8 }}
{{- if and $.Values.podDisruptionBudget.enabled (gt (int $pool.replicaCount) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvtrie.metadata" (list $ $role (printf "-%s" $role)) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvtrie.selector" $part | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
