# Three nodes with two copies of each block, on local NVMe and with RDMA, for one team on a trusted network.
# It needs the Secret kvtrie-tls, the storage class, an RDMA device plugin and the Prometheus Operator.
replicaCount: 3

cache:
  memory: 64Gi

persistence:
  enabled: true
  storageClass: local-nvme
  size: 3Ti

resources:
  requests: {cpu: "8"}

rdma:
  enabled: true
  resource: rdma/hca
  devices: mlx5_0:1

extraConfig:
  move-rate: 1GiB

tls:
  existingSecret: kvtrie-tls
  allowPlaintextUcx: true  # RDMA is not encrypted.

networkPolicy:
  clients:  # Their engines need the transport "ucx".
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: search}
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboard: {enabled: true}
