# Two prefill and two decode servers on GPUs behind the proxy, at the quality "high" once a Job has published a profile.
# It needs the Secrets kvtrie-tls, vllm-tls, vllm-api-key and hugging-face, the Prometheus Operator, and a claim
# calibration-text that holds prompts.jsonl. The Job takes a fifth GPU.
replicaCount: 3

cache:
  memory: 32Gi

tls:
  existingSecret: kvtrie-tls

vllm:
  enabled: true
  model: meta-llama/Llama-3.1-8B-Instruct
  huggingFaceSecret: hugging-face
  apiKeySecret: vllm-api-key
  credentials:
    tlsSecret: vllm-tls
  connector:
    quality: high
  prefill: &pool
    replicaCount: 2
    # The connector's gpu_memory must fit in the rest.
    extraArgs: [--gpu-memory-utilization=0.85]
    resources:
      requests: {cpu: "8", memory: 48Gi}
    tolerations: &gpu-machines
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  decode: *pool
  proxy:
    replicaCount: 2
  calibration:
    enabled: true
    text: prompts.jsonl
    textClaim: calibration-text
    credentials:
      tlsSecret: kvtrie-tls
    resources:
      requests: {cpu: "16", memory: 64Gi}
    tolerations: *gpu-machines

networkPolicy:
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboard: {enabled: true}
