{{- if and .Values.vllm.enabled .Values.networkPolicy.enabled }}
# vLLM's own port has routes that the proxy keeps from clients.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvtrie.metadata" (list . "proxy" "-pools") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvtrie.releaseSelector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvtrie.selector" (list . "proxy") | nindent 14 }}
        {{- with .Values.networkPolicy.monitoring }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {protocol: TCP, port: 8000}
{{- end }}
