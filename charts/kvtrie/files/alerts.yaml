# docs/monitoring.md says what to do for each. The nodes must be scraped as the job kvtrie-nodes, one job to a cluster.
# The chart puts in its own job, namespace and number of nodes.
groups:
  - name: kvtrie-nodes
    rules:
      - alert: KVTrieNodeDown
        expr: up{job="kvtrie-nodes"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} does not answer."

      # A pod that is gone or unscheduled is no target, so it is never down. The last number is the nodes expected.
      - alert: KVTrieNodesMissing
        expr: (count by (namespace, job) (up{job="kvtrie-nodes"}) or absent(up{job="kvtrie-nodes"}) - 1) < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus finds only {{ $value }} of the nodes of {{ $labels.job }}."

      - alert: KVTrieNodeNotReady
        expr: kvtrie_ready{job="kvtrie-nodes"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} has been recovering or draining for half an hour."

      - alert: KVTrieClusterSplit
        expr: >-
          (kvtrie_members{job="kvtrie-nodes"} and kvtrie_ready{job="kvtrie-nodes"} == 1)
          < on (namespace, job) group_left () sum by (namespace, job) (kvtrie_ready{job="kvtrie-nodes"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} sees only {{ $value }} of the nodes that are ready."

      # The second half is for damage that a new node met before its first scrape.
      - alert: KVTrieIntegrityFailures
        expr: >-
          increase(kvtrie_integrity_failures_total{job="kvtrie-nodes"}[15m]) > 0
          or (kvtrie_integrity_failures_total{job="kvtrie-nodes"} > 0
          unless kvtrie_integrity_failures_total{job="kvtrie-nodes"} offset 15m)
        labels: {severity: critical}
        annotations:
          summary: "The node {{ $labels.instance }} has removed damaged or unreadable entries."

      - alert: KVTrieDiskWriteFailures
        expr: increase(kvtrie_disk_write_failures_total{job="kvtrie-nodes"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The disk of the node {{ $labels.instance }} refuses writes."

      - alert: KVTrieDriveFailed
        expr: kvtrie_failed_drives{job="kvtrie-nodes"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A drive of the node {{ $labels.instance }} has taken no writes for ten minutes."

      - alert: KVTrieWritesShed
        expr: rate(kvtrie_shed_writes_total{job="kvtrie-nodes"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} keeps cutting puts short, since its disk is behind."

      - alert: KVTrieReclaimingCostly
        expr: >-
          rate(kvtrie_disk_moved_bytes_total{job="kvtrie-nodes"}[15m])
          > 2 * rate(kvtrie_disk_written_bytes_total{job="kvtrie-nodes"}[15m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "To make room, the node {{ $labels.instance }} moves over twice what it stores."

      - alert: KVTrieOutOfDescriptors
        expr: increase(kvtrie_refused_connections_total{job="kvtrie-nodes"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} has turned connections away for want of file descriptors."

      - alert: KVTrieNodeOverloaded
        expr: rate(kvtrie_refused_transfers_total{job="kvtrie-nodes"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} keeps turning transfers away."

      - alert: KVTrieCallersRefused
        expr: rate(kvtrie_refused_callers_total{job="kvtrie-nodes"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.instance }} keeps refusing callers as {{ $labels.cause }}."

      - alert: KVTrieTenantsFileInvalid
        expr: kvtrie_tenants_file_valid{job="kvtrie-nodes"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The node {{ $labels.instance }} cannot use its file of tenants, and goes by an earlier one."

      - alert: KVTrieCertificateExpiring
        expr: kvtrie_certificate_expiry_timestamp_seconds{job="kvtrie-nodes"} - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of the node {{ $labels.instance }} has under a week left."

  # These read the engines' series, whatever their jobs.
  - name: kvtrie-clients
    rules:
      - alert: KVTrieRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(kvtrie_client_failures_total[5m]))
          / sum by (namespace, job) (rate(kvtrie_client_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache cuts short {{ $value | humanizePercentage }} of the requests of {{ $labels.job }}."

      - alert: KVTrieHandOffsMissed
        expr: >-
          sum by (namespace, job) (rate(vllm:kvtrie_missed_hand_offs_total[5m]))
          / sum by (namespace, job) (rate(vllm:kvtrie_hand_offs_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engines of {{ $labels.job }} miss {{ $value | humanizePercentage }} of their hand-offs."

      - alert: KVTrieDamagedReads
        expr: increase(kvtrie_client_failures_total{cause="damaged"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine {{ $labels.instance }} has lost hits to damaged frames."

      # The counter stays up until the engine restarts, and so does its refusal to load.
      - alert: KVTrieAuditFailed
        expr: '{__name__=~"vllm:kvtrie_audit_mismatches_total|kvtrie_client_audit_mismatches_total"} > 0'
        labels: {severity: critical}
        annotations:
          summary: "The engine {{ $labels.instance }} was given KV that is not its model's, and has stopped using the cache."

      - alert: KVTrieNoProfile
        expr: sum by (namespace, job) (rate(kvtrie_client_puts_without_profile_total[15m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The engines of {{ $labels.job }} ask for a lossy quality, and store exactly for want of a profile."

      # A few percent are refined on text like the calibration's.
      - alert: KVTrieProfileMisfit
        expr: >-
          sum by (namespace, job) (rate(kvtrie_client_refined_frames_total[15m]))
          / sum by (namespace, job) (rate(kvtrie_client_encoded_frames_total[15m])) > 0.3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the frames of {{ $labels.job }} need more bits than calibrated."

      - alert: KVTrieCodecFallback
        expr: >-
          sum by (namespace, job) (rate(kvtrie_client_fallback_frames_total[15m]))
          / sum by (namespace, job) (rate(kvtrie_client_encoded_frames_total[15m])) > 0.02
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the frames of {{ $labels.job }} fall back from the predictor."
