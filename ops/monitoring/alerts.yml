# docs/runbook.md has a section for each alert.
groups:
  - name: coalescer
    interval: 15s
    rules:
      - alert: CoalescerDown
        expr: up{job="coalescer"} == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "The instance does not answer."}
      - alert: CoalescerFallingBehind
        expr: coalescer_oldest_unstored_age_seconds > 15
        for: 15s
        labels: {severity: warning}
        annotations: {summary: "An update has waited more than 15 s for the store."}
      - alert: CoalescerKeyBusy
        expr: >-
          max_over_time(coalescer_widened_records[30s]) > 0
          and ignoring (outcome) rate(coalescer_flushes_total{outcome="busy"}[1m]) > 0.1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The store keeps answering busy."}
      - alert: CoalescerStoreUnavailable
        expr: max_over_time(coalescer_open_breakers[30s]) > 0
        for: 45s
        labels: {severity: critical}
        annotations: {summary: "The store, or one of its nodes, takes no writes."}
      - alert: CoalescerBufferFilling
        expr: >-
          coalescer_memory_bytes / coalescer_memory_limit_bytes > 0.7
          or coalescer_journal_bytes / coalescer_journal_limit_bytes > 0.7
        for: 30s
        labels: {severity: warning}
        annotations: {summary: "Memory or the journal is over 70% of its cap."}
      - alert: CoalescerWritersHeldBack
        expr: rate(coalescer_backpressure_seconds_total[1m]) > 0.5
        for: 30s
        labels: {severity: warning}
        annotations: {summary: "Writers wait for room."}
      - alert: CoalescerJournalFailing
        expr: coalescer_journal_failing == 1
        labels: {severity: critical}
        annotations: {summary: "The journal cannot be written, so writes are refused."}
      - alert: CoalescerSlowDisk
        expr: histogram_quantile(0.99, rate(coalescer_journal_sync_seconds_bucket[1m])) > 0.1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "One journal sync in a hundred takes over 100 ms."}
      - alert: CoalescerDeadLetters
        expr: coalescer_dead_letters > 0
        labels: {severity: warning}
        annotations: {summary: "The store has refused a change for good."}
      - alert: CoalescerShortIdHorizon
        expr: coalescer_id_horizon_seconds < 60
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Ids are forgotten within a minute, so a late retry may count twice."}
      - alert: CoalescerOutsideChanges
        expr: increase(coalescer_outside_changes_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Another writer changes a field that local answers judge."}
      - alert: CoalescerShardUnserved
        expr: sum by (job) (coalescer_served_shards) < max by (job) (coalescer_shards)
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "A shard of the cluster takes no writes."}
      - alert: CoalescerSourceLagging
        expr: >-
          min_over_time(coalescer_source_lag_events[1m]) > 10000
          or min_over_time(coalescer_source_lag_events[2m]) > 0
          and ignoring (result) rate(coalescer_updates_total{result="accepted"}[2m]) == 0
        labels: {severity: warning}
        annotations: {summary: "The source topic is far ahead, or is not being read."}
