# docs/kubernetes.md explains these. An install needs either tls.existingSecret or allowAnonymous.
# Sizes are Kubernetes quantities, such as 512Mi or 1.5Ti.

# In place of the chart's name, and of the whole of RELEASE-kvtrie.
nameOverride: ""
fullnameOverride: ""
# Labels for every object and pod.
commonLabels: {}
# The cluster's DNS suffix.
clusterDomain: cluster.local

# Built from deploy/Dockerfile. None is published, so push it to a registry of your own.
image:
  repository: kvtrie
  # By default the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
# For all pods, as [{name: SECRET}].
imagePullSecrets: []

# How many nodes.
replicaCount: 1

cache:
  # Each node's memory tier. The pod's request and limit follow from it.
  memory: 1Gi
  # How many nodes hold each block. By default 2, and a lone node keeps 1.
  copies: null
  # How long a block lives after its last write, such as 12h. By default until it is evicted.
  ttl: ""
  # What is evicted first: reuse or lru.
  policy: reuse
  # The limit on connections through RDMA. Further ones go by TCP, and 0 leaves only gRPC.
  directConnections: 128

# The disk tier.
persistence:
  enabled: false
  # The volume claims of each node, one for each drive, and the size of each.
  drives: 1
  size: 100Gi
  # By default the cluster's default class.
  storageClass: ""
  # The limit on each data folder. By default 90% of the size, which leaves the file system its own.
  limit: ""
  # A Secret whose entry disk.key encrypts the data folders. It must be set before they are first used.
  keySecret: ""
  # Lets a node start after one of its claims was replaced, and give up what lay there.
  allowMissingDrives: false
  # Retain or Delete: what becomes of the claims on uninstall, and when nodes are taken away. KV reveals its
  # prompts, and nothing can drop it from a claim that has no node.
  whenDeleted: Delete
  whenScaled: Retain

# What a node does on SIGTERM, in this order. The pod's grace period is the sum.
shutdown:
  # For handing blocks to the other nodes. By default 0 with a disk tier, or else one for each 90Mi of memory, and 60 at least.
  handOverSeconds: null
  # In its place if that is 0: for copying blocks to nodes that have just started.
  refillSeconds: 30
  # For the transfers that are under way.
  graceSeconds: 5
  # For writing memory to disk, and exiting.
  flushSeconds: 60

log:
  # json or text.
  format: json
  level: info

# Serve without TLS. Whoever reaches the pods can then read KV, which reveals its prompts, and can drop it.
allowAnonymous: false

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes. Nodes pick up a new one without a restart.
  existingSecret: ""
  # A DNS name in that certificate. By default FULLNAME.NAMESPACE.svc. Any certificate with it has every right.
  serverName: ""
  # Allows rdma, which goes around TLS.
  allowPlaintextUcx: false

# Who may do what. Nodes pick up a change without a restart. Without any, each caller needs a certificate from the CA,
# and may read and write as the tenant "default".
tenants: {}
#  search:
#    quota: 40%
#    callers:
#      - {certificate: prefill.search.example, rights: [read, write]}
#      - {tokenKey: search, rights: [read]}
# The Secret whose keys `tokenKey` names. Each holds one bearer token.
tokensSecret: ""

rdma:
  # Frames go by RDMA in place of TCP. A node that cannot use it does not start.
  enabled: false
  # The extended resource of the cluster's device plugin, such as rdma/hca. Nodes and vLLM servers each ask for one.
  resource: ""
  # As in UCX_TLS and UCX_NET_DEVICES. The devices are the nodes'. Clients choose their own.
  transports: rc
  devices: ""

# The settings member-timeout, move-rate and weight of `kvtrie serve`, such as {move-rate: 1GiB}. With a disk tier,
# member-timeout is 60s, so that the others do not copy the share of a pod that is being replaced.
extraConfig: {}

service:
  # Clients find the nodes through this port, and then call the pods directly.
  port: 7420
  annotations: {}

serviceAccount:
  create: true
  # By default the full name, or the namespace's default account if none is created.
  name: ""
  annotations: {}

# For all pods and containers. They meet the "restricted" Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

# The rest of this section is for the nodes' pods. Memory that is left out of the resources is worked out.
resources:
  requests: {cpu: "1"}
# How long a node may take to migrate or recover its data folders before it is restarted.
startupSeconds: 1800
# How long a new pod must be ready before an upgrade goes on to the next. Some releases of Kubernetes ignore it.
minReadySeconds: 15
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# By default the nodes prefer different machines.
affinity: {}
topologySpreadConstraints: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Lets evictions take only one at a time of several nodes, and of the servers of a pool.
podDisruptionBudget:
  enabled: true

# Admits only this release's pods and the peers below, each a list as in a NetworkPolicy's `from`. RDMA bypasses it.
networkPolicy:
  enabled: true
  # To the nodes: engines outside this release.
  clients: []
  # To the nodes' metrics, and to the vLLM servers, whose one port has their API too. The ServiceMonitor needs it.
  monitoring: []

monitoring:
  # These two need the Prometheus Operator. Their labels are for its selectors.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap, whose labels are for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# `helm test` stores a prompt and reads it back.
test:
  # With TLS: a Secret with a client's tls.crt and tls.key, or a key of tokensSecret. With tenants, it needs one that
  # may read and write. Without tenants it uses the nodes' certificate by default.
  credentials:
    tlsSecret: ""
    tokenKey: ""

# A pool of prefill servers, a pool of decode servers, and the proxy in front of them.
vllm:
  enabled: false
  # Built from deploy/Dockerfile.vllm. The proxy and the calibration use it too.
  image:
    repository: kvtrie-vllm
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  # A Hugging Face name, or a folder in one of extraVolumes.
  model: ""
  # A Secret whose key `token` is a Hugging Face token.
  huggingFaceSecret: ""
  # A Secret whose key `api-key` clients must send. The proxy and the servers both check it.
  apiKeySecret: ""
  # The connector's settings, such as quality, mode and ttl. The chart adds the address, the profile, the
  # credentials and, with rdma, the transport. The modes "on" and "off" need their quotes.
  connector:
    quality: exact
  # At a lossy quality the servers use the published profile, and store exactly until there is one. To pin a profile
  # instead, name its file in a claim that pods on several machines can mount. The servers then wait until it is there,
  # and hold their GPUs meanwhile. For a calibration, user 10001 must be able to write to it.
  profile:
    existingClaim: ""
    file: ""
  # With TLS, as for `test`. Their certificate must not have tls.serverName, which would give them every right.
  credentials:
    tlsSecret: ""
    tokenKey: ""
  # The extended resource that `gpus` counts.
  gpuResource: nvidia.com/gpu
  # The size of /dev/shm, through which ranks talk.
  sharedMemory: 8Gi
  # How long a server may take to fetch and load its model.
  startupSeconds: 3600
  # How long a server that is told to stop may go on with its replies.
  shutdownSeconds: 120
  # For both pools and the calibration. Downloads go to an emptyDir unless HF_HOME names one of these volumes.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  prefill:
    replicaCount: 1
    # Also the tensor-parallel size, unless extraArgs gives another.
    gpus: 1
    # For `vllm serve`.
    extraArgs: []
    resources: {}
    podAnnotations: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
  # As for prefill.
  decode:
    replicaCount: 1
    gpus: 1
    extraArgs: []
    resources: {}
    podAnnotations: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
  proxy:
    replicaCount: 1
    # Of its Service, which is the OpenAI-compatible address.
    port: 8080
    # In place of apiKeySecret: every pod of the cluster may then use the model.
    allowAnonymous: false
    # For `kvtrie proxy`.
    extraArgs: []
    resources:
      requests: {cpu: 500m, memory: 512Mi}
    podAnnotations: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
  # A Job that makes a profile and publishes it. With profile.file, it writes that file unless it exists.
  calibration:
    enabled: false
    # A file or a folder in textClaim, or else in the profile's claim. Without it the model samples its own text.
    text: ""
    textClaim: ""
    # To publish under TLS: those of a caller with the right admin in the servers' tenant. Without tenants, only the
    # nodes' own Secret has that right.
    credentials:
      tlsSecret: ""
      tokenKey: ""
    # A claim of the Job's own for its work, which holds KV of that text. With one, a Job that was interrupted carries on.
    existingClaim: ""
    # The cluster must have these beyond the pools' own, or the Job never starts.
    gpus: 1
    # For `kvtrie calibrate`.
    extraArgs: []
    resources: {}
    podAnnotations: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
