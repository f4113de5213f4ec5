# Each alert is quiet for the first two minutes, and fires by the fifth.
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="coalescer"}', values: 1x8 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerDown, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerDown
        exp_alerts:
          - exp_labels: {job: coalescer, severity: critical}
            exp_annotations: {summary: "The instance does not answer."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_oldest_unstored_age_seconds{job="coalescer"}', values: 0x8 15+15x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerFallingBehind, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerFallingBehind
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "An update has waited more than 15 s for the store."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_widened_records{job="coalescer"}', values: 0x8 1x20}
      - {series: 'coalescer_flushes_total{job="coalescer",outcome="busy"}', values: 0x8 10+10x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerKeyBusy, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerKeyBusy
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "The store keeps answering busy."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_open_breakers{job="coalescer"}', values: 0 1 0x6 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerStoreUnavailable, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerStoreUnavailable
        exp_alerts:
          - exp_labels: {job: coalescer, severity: critical}
            exp_annotations: {summary: "The store, or one of its nodes, takes no writes."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_memory_bytes{job="coalescer"}', values: 50x8 80x20}
      - {series: 'coalescer_memory_limit_bytes{job="coalescer"}', values: 100x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerBufferFilling, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerBufferFilling
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "Memory or the journal is over 70% of its cap."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_backpressure_seconds_total{job="coalescer",cap="record"}', values: 0+1x8 30+30x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerWritersHeldBack, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerWritersHeldBack
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning, cap: record}
            exp_annotations: {summary: "Writers wait for room."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_journal_failing{job="coalescer"}', values: 0x8 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerJournalFailing, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerJournalFailing
        exp_alerts:
          - exp_labels: {job: coalescer, severity: critical}
            exp_annotations: {summary: "The journal cannot be written, so writes are refused."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_journal_sync_seconds_bucket{job="coalescer",le="0.1"}', values: 0+100x8 850+50x20}
      - {series: 'coalescer_journal_sync_seconds_bucket{job="coalescer",le="1"}', values: 0+100x30}
      - {series: 'coalescer_journal_sync_seconds_bucket{job="coalescer",le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerSlowDisk, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerSlowDisk
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "One journal sync in a hundred takes over 100 ms."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_dead_letters{job="coalescer"}', values: 0x8 2x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerDeadLetters, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerDeadLetters
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "The store has refused a change for good."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_id_horizon_seconds{job="coalescer"}', values: 600x8 31x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerShortIdHorizon, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerShortIdHorizon
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "Ids are forgotten within a minute, so a late retry may count twice."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_outside_changes_total{job="coalescer"}', values: 0x8 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerOutsideChanges, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerOutsideChanges
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "Another writer changes a field that local answers judge."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_shards{job="coalescer"}', values: 12x30}
      - {series: 'coalescer_served_shards{job="coalescer",instance="a"}', values: 6x30}
      - {series: 'coalescer_served_shards{job="coalescer",instance="b"}', values: 6x8 5x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerShardUnserved, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerShardUnserved
        exp_alerts:
          - exp_labels: {job: coalescer, severity: critical}
            exp_annotations: {summary: "A shard of the cluster takes no writes."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_source_lag_events{job="coalescer"}', values: 50x8 20000x20}
      - {series: 'coalescer_updates_total{job="coalescer",result="accepted"}', values: 0+9x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerSourceLagging, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerSourceLagging
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "The source topic is far ahead, or is not being read."}
  - interval: 15s
    input_series:
      - {series: 'coalescer_source_lag_events{job="coalescer"}', values: 0x8 5x20}
      - {series: 'coalescer_updates_total{job="coalescer",result="accepted"}', values: 7x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: CoalescerSourceLagging, exp_alerts: []}
      - eval_time: 5m
        alertname: CoalescerSourceLagging
        exp_alerts:
          - exp_labels: {job: coalescer, severity: warning}
            exp_annotations: {summary: "The source topic is far ahead, or is not being read."}
