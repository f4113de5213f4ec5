global:
  scrape_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: coalescer
    authorization:
      credentials_file: /run/secrets/monitor_token
    static_configs:
      - targets: [coalescer:7421]
