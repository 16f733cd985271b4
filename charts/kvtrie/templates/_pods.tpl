{{/* What all pods have. Takes the root context, and the values that place the pod. */}}
{{- define "kvtrie.pod" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "kvtrie.serviceAccount" $root | quote }}
automountServiceAccountToken: false
{{- /* A Service named kvtrie-serve would set variables that a node takes for unknown settings. */}}
enableServiceLinks: false
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (last .) "affinity" "nodeSelector" "priorityClassName" "tolerations" "topologySpreadConstraints" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container's argument, in which Kubernetes must not expand $(NAME). */}}
{{- define "kvtrie.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* What all containers have. Takes the root context and an image's values. */}}
{{- define "kvtrie.container" -}}
{{- $root := first . }}
{{- with last . -}}
image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $root.Chart.AppVersion }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml $root.Values.securityContext | nindent 2 }}
{{- end }}

{{/* The `env`, `volumeMounts` and `volumes` that let a client in. Takes the root context and its credentials. */}}
{{- define "kvtrie.client" -}}
{{- $root := first . }}
{{- $credentials := last . }}
{{- if $root.Values.tls.existingSecret }}
env:
  - {name: KVTRIE_TLS_CA, value: /etc/kvtrie/client/ca.crt}
  - {name: KVTRIE_TLS_SERVER_NAME, value: {{ include "kvtrie.serverName" $root | quote }}}
  {{- if $credentials.tlsSecret }}
  - {name: KVTRIE_TLS_CERT, value: /etc/kvtrie/client/tls.crt}
  - {name: KVTRIE_TLS_KEY, value: /etc/kvtrie/client/tls.key}
  {{- end }}
  {{- if $credentials.tokenKey }}
  - {name: KVTRIE_TOKEN_FILE, value: /etc/kvtrie/client/token}
  {{- end }}
volumeMounts:
  - {name: credentials, mountPath: /etc/kvtrie/client, readOnly: true}
volumes:
  - name: credentials
    projected:
      defaultMode: 0440
      sources:
        - secret:
            name: {{ $root.Values.tls.existingSecret | quote }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- with $credentials.tlsSecret }}
        - secret:
            name: {{ quote . }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        {{- end }}
        {{- with $credentials.tokenKey }}
        - secret:
            name: {{ $root.Values.tokensSecret | quote }}
            items: [{key: {{ quote . }}, path: token}]
        {{- end }}
{{- else }}
{env: [], volumeMounts: [], volumes: []}
{{- end }}
{{- end }}
