# Three nodes with two copies of each block, on local NVMe, for two teams.
# It needs the Secrets kvtrie-tls and kvtrie-tokens, the storage class and the Prometheus Operator.
replicaCount: 3

cache:
  memory: 64Gi

persistence:
  enabled: true
  storageClass: local-nvme
  size: 3Ti

resources:
  requests: {cpu: "8"}

extraConfig:
  move-rate: 1GiB

tls:
  existingSecret: kvtrie-tls

tokensSecret: kvtrie-tokens
tenants:
  search:
    quota: 60%
    callers:
      - {certificate: engines.search.example, rights: [read, write]}
  support:
    callers:
      - {tokenKey: support, rights: [read, write, admin]}
  platform:
    quota: 1%
    callers:
      - {tokenKey: helm-test, rights: [read, write]}
      - {tokenKey: operator, rights: [operator]}

test:
  credentials:
    tokenKey: helm-test

networkPolicy:
  clients:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [search, support]}
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboard: {enabled: true}
