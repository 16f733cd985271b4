{{- if .Values.vllm.enabled }}
{{- $part := list . "proxy" }}
{{- $proxy := .Values.vllm.proxy }}
apiVersion: v1
kind: Service
metadata: {{- include "kvtrie.metadata" (list . "proxy" "-proxy" (dict "kvtrie/metrics" "true")) | nindent 2 }}
spec:
  ipFamilies: [IPv4]
  selector: {{- include "kvtrie.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ $proxy.port }}, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvtrie.metadata" (list . "proxy" "-proxy") | nindent 2 }}
spec:
  replicas: {{ $proxy.replicaCount }}
  selector:
    matchLabels: {{- include "kvtrie.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvtrie.podLabels" $part | nindent 8 }}
      annotations: {{- toYaml $proxy.podAnnotations | nindent 8 }}
    spec:
      {{- include "kvtrie.pod" (list . $proxy) | nindent 6 }}
      # The pause below, and the proxy's 120 seconds for open requests.
      terminationGracePeriodSeconds: 130
      containers:
        - name: proxy
          {{- include "kvtrie.container" (list . .Values.vllm.image) | nindent 10 }}
          command: [kvtrie, proxy]
          args:
            - --listen=0.0.0.0:8080
            {{- range $role := list "prefill" "decode" }}
            - --{{ $role }}=dns+http://{{ include "kvtrie.fullname" $ }}-{{ $role }}.{{ include "kvtrie.domain" $ }}:8000
            {{- end }}
            {{- if $proxy.allowAnonymous }}
            - --allow-anonymous
            {{- end }}
            {{- with $proxy.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env: {{- include "kvtrie.apiKey" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          lifecycle:
            # It stops listening at SIGTERM, and the Service takes a moment to stop sending.
            preStop:
              exec: {command: [sleep, "5"]}
          readinessProbe:
            httpGet: {port: http, path: /health}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {port: http, path: /metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $proxy.resources | nindent 12 }}
{{- end }}
