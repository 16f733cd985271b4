# promtool test rules deploy/prometheus/alerts_test.yaml
# Each check lists all that fires, and most cases have a series beside the failing one that must stay quiet.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: A node is down after more than a restart
    interval: 1m
    input_series:
      - {series: 'up{job="kvtrie-nodes", instance="a"}', values: 1 0 0 0 1}
      - {series: 'up{job="kvtrie-nodes", instance="restarts"}', values: 1 1 0 1 1}
      - {series: 'up{job="another", instance="c"}', values: 0x4}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, instance) (ALERTS{alertstate="firing"})', eval_time: 1m}
      - {expr: *firing, eval_time: 2m, exp_samples: [{labels: '{alertname="KVTrieNodeDown", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 4m}

  - name: The targets vanish
    interval: 1m
    input_series:
      - {series: 'up{job="kvtrie-nodes", instance="a"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
    alert_rule_test:
      - alertname: KVTrieNodesMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: kvtrie-nodes, severity: warning}
            exp_annotations: {summary: Prometheus finds only 0 of the nodes of kvtrie-nodes.}

  - name: A node that recovers has no view yet, and is no split
    interval: 1m
    input_series:
      - &up {series: 'up{job="kvtrie-nodes", instance="a"}', values: 1x90}
      - {series: 'kvtrie_ready{job="kvtrie-nodes", instance="a"}', values: 1x40}
      - {series: 'kvtrie_ready{job="kvtrie-nodes", instance="b"}', values: 0x40}
      - {series: 'kvtrie_members{job="kvtrie-nodes", instance="a"}', values: 1x40}
      - {series: 'kvtrie_members{job="kvtrie-nodes", instance="b"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="KVTrieNodeNotReady", instance="b"}', value: 1}]}

  - name: A node loses sight of another
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_ready{job="kvtrie-nodes", instance="a"}', values: 1x20}
      - {series: 'kvtrie_ready{job="kvtrie-nodes", instance="b"}', values: 1x20}
      - {series: 'kvtrie_members{job="kvtrie-nodes", instance="a"}', values: 2x20}
      - {series: 'kvtrie_members{job="kvtrie-nodes", instance="b"}', values: 2x9 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="KVTrieClusterSplit", instance="b"}', value: 1}]}

  - name: One damaged entry is enough, even before the first scrape
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_integrity_failures_total{job="kvtrie-nodes", instance="a"}', values: 0x19 1x40}
      - {series: 'kvtrie_integrity_failures_total{job="kvtrie-nodes", instance="new"}', values: _x40 1x20}
      - {series: 'kvtrie_integrity_failures_total{job="kvtrie-nodes", instance="sound"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="KVTrieIntegrityFailures", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="KVTrieIntegrityFailures", instance="new"}', value: 1}]}
      - {expr: *firing, eval_time: 60m}

  - name: A disk refuses a write, and a restart is no rise
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_disk_write_failures_total{job="kvtrie-nodes", instance="a"}', values: 0x4 1x30}
      - {series: 'kvtrie_disk_write_failures_total{job="kvtrie-nodes", instance="restarts"}', values: 7x4 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="KVTrieDiskWriteFailures", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 25m}

  - name: A drive stays failed and writes stay shed, or both pass
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_failed_drives{job="kvtrie-nodes", instance="a"}', values: 0 1x20}
      - {series: 'kvtrie_failed_drives{job="kvtrie-nodes", instance="mended"}', values: 0 1x5 0x14}
      - {series: 'kvtrie_shed_writes_total{job="kvtrie-nodes", instance="b"}', values: 0+5x20}
      - {series: 'kvtrie_shed_writes_total{job="kvtrie-nodes", instance="burst"}', values: 0 500x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="KVTrieDriveFailed", instance="a"}', value: 1}
          - {labels: '{alertname="KVTrieWritesShed", instance="b"}', value: 1}

  - name: Reclaiming moves much or little, and an idle node nothing
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_disk_written_bytes_total{job="kvtrie-nodes", instance="a"}', values: 0+100x40}
      - {series: 'kvtrie_disk_moved_bytes_total{job="kvtrie-nodes", instance="a"}', values: 0+300x40}
      - {series: 'kvtrie_disk_written_bytes_total{job="kvtrie-nodes", instance="usual"}', values: 0+100x40}
      - {series: 'kvtrie_disk_moved_bytes_total{job="kvtrie-nodes", instance="usual"}', values: 0+50x40}
      - {series: 'kvtrie_disk_written_bytes_total{job="kvtrie-nodes", instance="idle"}', values: 0x40}
      - {series: 'kvtrie_disk_moved_bytes_total{job="kvtrie-nodes", instance="idle"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="KVTrieReclaimingCostly", instance="a"}', value: 1}]}

  - name: A node runs out of descriptors once
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_refused_connections_total{job="kvtrie-nodes", instance="a"}', values: 0x4 9x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="KVTrieOutOfDescriptors", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 25m}

  - name: Refusals go on, or are one burst
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_refused_transfers_total{job="kvtrie-nodes", instance="a"}', values: 0+5x20}
      - {series: 'kvtrie_refused_transfers_total{job="kvtrie-nodes", instance="burst"}', values: 0 500x20}
      - {series: 'kvtrie_refused_callers_total{job="kvtrie-nodes", instance="b", cause="denied"}', values: 0+5x20}
      - {series: 'kvtrie_refused_callers_total{job="kvtrie-nodes", instance="burst", cause="denied"}', values: 0 500x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="KVTrieNodeOverloaded", instance="a"}', value: 1}
          - {labels: '{alertname="KVTrieCallersRefused", instance="b"}', value: 1}

  - name: The file of tenants stays invalid, or its tokens arrive a moment after it
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_tenants_file_valid{job="kvtrie-nodes", instance="a"}', values: 1 0x10}
      - {series: 'kvtrie_tenants_file_valid{job="kvtrie-nodes", instance="moment"}', values: 1 0 0 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="KVTrieTenantsFileInvalid", instance="a"}', value: 1}]}

  - name: A certificate ends a week and 20 minutes after the start
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_certificate_expiry_timestamp_seconds{job="kvtrie-nodes", instance="a"}', values: 606000x40}
      - {series: 'kvtrie_certificate_expiry_timestamp_seconds{job="kvtrie-nodes", instance="renewed"}', values: 606000x24 9000000x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="KVTrieCertificateExpiring", instance="a"}', value: 1}]}

  - name: Requests fail by several causes together
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_client_requests_total{job="failing", operation="get"}', values: 0+100x20}
      - {series: 'kvtrie_client_failures_total{job="failing", cause="unavailable"}', values: 0+3x20}
      - {series: 'kvtrie_client_failures_total{job="failing", cause="exhausted"}', values: 0+3x20}
      - {series: 'kvtrie_client_requests_total{job="tolerable", operation="get"}', values: 0+100x20}
      - {series: 'kvtrie_client_failures_total{job="tolerable", cause="unavailable"}', values: 0+4x20}
      - {series: 'kvtrie_client_requests_total{job="idle", operation="get"}', values: 0x20}
      - {series: 'kvtrie_client_failures_total{job="idle", cause="unavailable"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
    alert_rule_test:
      - alertname: KVTrieRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: failing, severity: warning}
            exp_annotations: {summary: The cache cuts short 6% of the requests of failing.}

  - name: Hand-offs are missed by several causes together
    interval: 1m
    input_series:
      - *up
      - {series: 'vllm:kvtrie_hand_offs_total{job="misses"}', values: 0+100x20}
      - {series: 'vllm:kvtrie_missed_hand_offs_total{job="misses", cause="quality"}', values: 0+4x20}
      - {series: 'vllm:kvtrie_missed_hand_offs_total{job="misses", cause="not_found"}', values: 0+4x20}
      - {series: 'vllm:kvtrie_hand_offs_total{job="once"}', values: 0+1x20}
      - {series: 'vllm:kvtrie_missed_hand_offs_total{job="once", cause="not_found"}', values: 0 1x19}
      - {series: 'vllm:kvtrie_hand_offs_total{job="prefill"}', values: 0x20}
      - {series: 'vllm:kvtrie_missed_hand_offs_total{job="prefill", cause="not_found"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
    alert_rule_test:
      - alertname: KVTrieHandOffsMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: misses, severity: warning}
            exp_annotations: {summary: The engines of misses miss 8% of their hand-offs.}

  - name: One damaged read is enough
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_client_failures_total{instance="a", cause="damaged"}', values: 0x4 1x30}
      - {series: 'kvtrie_client_failures_total{instance="b", cause="unavailable"}', values: 0x4 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="KVTrieDamagedReads", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 25m}

  - name: The traffic drifts away from the profile
    interval: 1m
    input_series:
      - *up
      - {series: 'kvtrie_client_encoded_frames_total{job="drifts"}', values: 0+100x90}
      - {series: 'kvtrie_client_refined_frames_total{job="drifts"}', values: 0+5x30 200+50x59}
      - {series: 'kvtrie_client_fallback_frames_total{job="drifts"}', values: 0x30 4+4x59}
      - {series: 'kvtrie_client_encoded_frames_total{job="fits"}', values: 0+100x90}
      - {series: 'kvtrie_client_refined_frames_total{job="fits"}', values: 0+25x90}
      - {series: 'kvtrie_client_fallback_frames_total{job="fits"}', values: 0+1x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m}
    alert_rule_test:
      - alertname: KVTrieProfileMisfit
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: drifts, severity: warning}
            exp_annotations: {summary: 50% of the frames of drifts need more bits than calibrated.}
      - alertname: KVTrieCodecFallback
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: drifts, severity: warning}
            exp_annotations: {summary: 4% of the frames of drifts fall back from the predictor.}

  - name: An audit fails, and an engine has no profile
    interval: 1m
    input_series:
      - *up
      - {series: 'vllm:kvtrie_audit_mismatches_total{instance="misled"}', values: 0x9 1x80}
      - {series: 'kvtrie_client_audit_mismatches_total{instance="sound"}', values: 0x90}
      - {series: 'kvtrie_client_puts_without_profile_total{job="waits"}', values: 0+5x90}
      - {series: 'kvtrie_client_puts_without_profile_total{job="calibrated"}', values: 0+5x20 100x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
    alert_rule_test:
      - alertname: KVTrieAuditFailed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: misled, severity: critical}
            exp_annotations:
              summary: The engine misled was given KV that is not its model's, and has stopped using the cache.
      - alertname: KVTrieNoProfile
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: waits, severity: warning}
            exp_annotations:
              summary: The engines of waits ask for a lossy quality, and store exactly for want of a profile.
