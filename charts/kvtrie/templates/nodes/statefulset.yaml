{{- $part := list . "node" }}
{{- $name := include "kvtrie.fullname" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvtrie.metadata" (list . "node" "") | nindent 2 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ .Values.replicaCount }}
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "kvtrie.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvtrie.podLabels" $part | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* Not of the tenants, which a running node reads again. */}}
      annotations: {{- merge (dict "checksum/config" (include "kvtrie.config" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "kvtrie.pod" (list . .Values) | nindent 6 }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "kvtrie.selector" $part | nindent 20 }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add (include "kvtrie.handOverSeconds" . | int | default .Values.shutdown.refillSeconds) .Values.shutdown.graceSeconds .Values.shutdown.flushSeconds }}
      containers:
        - name: kvtrie
          {{- include "kvtrie.container" (list . .Values.image) | nindent 10 }}
          {{- if .Values.rdma.enabled }}
          command:
            - sh
            - -c
            - | {{- .Files.Get "files/start-with-rdma.sh" | trim | nindent 14 }}
            - start-with-rdma
            - {{ include "kvtrie.podMemory" . | quote }}
            - {{ .Values.rdma.transports | quote }}
            - {{ .Values.rdma.devices | quote }}
          {{- end }}
          args: [serve, --config, /etc/kvtrie/config/serve.toml]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVTRIE_SERVE_ADVERTISE
              value: $(POD_IP):7420
            - name: KVTRIE_SERVE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: KVTRIE_SERVE_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Kubernetes copies this label from the machine since 1.35. Before that it is empty.
            - name: KVTRIE_SERVE_ZONE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
            {{- if .Values.tls.existingSecret }}
            # For an operator's commands, through `kubectl exec`.
            - {name: KVTRIE_TLS_CA, value: /etc/kvtrie/tls/ca.crt}
            - {name: KVTRIE_TLS_CERT, value: /etc/kvtrie/tls/tls.crt}
            - {name: KVTRIE_TLS_KEY, value: /etc/kvtrie/tls/tls.key}
            - {name: KVTRIE_TLS_SERVER_NAME, value: {{ include "kvtrie.serverName" . | quote }}}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: cache, containerPort: 7420}
            - {name: health, containerPort: 7421}
            - {name: metrics, containerPort: 9420}
          # Not readiness, which waits for the node's share of the blocks however long that takes.
          startupProbe:
            tcpSocket: {port: 7420}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            grpc: {port: 7421, service: kvtrie.v1.CacheService}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 7421}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- include "kvtrie.nodeResources" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvtrie/config, readOnly: true}
            {{- if .Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/kvtrie/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tokensSecret }}
            - {name: tokens, mountPath: /etc/kvtrie/tokens, readOnly: true}
            {{- end }}
            {{- if .Values.persistence.keySecret }}
            - {name: disk-key, mountPath: /etc/kvtrie/disk, readOnly: true}
            {{- end }}
            {{- range include "kvtrie.drives" . | fromJsonArray }}
            - {{ toJson . }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ quote $name }}}
        {{- with .Values.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.tokensSecret }}
        - name: tokens
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.persistence.keySecret }}
        - name: disk-key
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if .Values.persistence.enabled }}
  persistentVolumeClaimRetentionPolicy: {{- pick .Values.persistence "whenDeleted" "whenScaled" | toYaml | nindent 4 }}
  volumeClaimTemplates:
    {{- range include "kvtrie.drives" . | fromJsonArray }}
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: {{ .name }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson $.Values.persistence.size }}}
    {{- end }}
  {{- end }}
