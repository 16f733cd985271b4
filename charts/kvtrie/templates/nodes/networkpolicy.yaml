{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvtrie.metadata" (list . "node" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvtrie.selector" (list . "node") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvtrie.releaseSelector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [node, prefill, decode, calibration, test]}
        {{- with .Values.networkPolicy.clients }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {protocol: TCP, port: 7420}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {protocol: TCP, port: 9420}
    {{- end }}
{{- end }}
