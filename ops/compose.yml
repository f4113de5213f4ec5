# coalescer in front of Redis, with Prometheus and Grafana. Set COALESCER_ADMIN_TOKEN and
# COALESCER_MONITOR_TOKEN, then: docker compose -f ops/compose.yml up --build
name: coalescer
services:
  coalescer:
    build: {context: .., dockerfile: ops/Dockerfile}
    environment:
      COALESCER_SINK: redis://redis:6379
      COALESCER_ADMIN_TOKEN: ${COALESCER_ADMIN_TOKEN:?}
      COALESCER_MONITOR_TOKEN: ${COALESCER_MONITOR_TOKEN:?}
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"]
    volumes: ["journal:/data"]
    # Longer than drain_timeout.
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on: [redis]
  redis:
    image: redis:7
    command: [--appendonly, "yes", --appendfsync, always]
    volumes: ["redis:/data"]
  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/etc/prometheus:ro"]
    secrets: [monitor_token]
  grafana:
    image: grafana/grafana:11.1.0
    ports: ["127.0.0.1:3001:3000"]
    volumes:
      - ./monitoring/dashboard.json:/etc/coalescer/dashboard.json:ro
      - ./monitoring/grafana-source.yml:/etc/grafana/provisioning/datasources/source.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/coalescer.yml:ro
secrets:
  monitor_token: {environment: COALESCER_MONITOR_TOKEN}
volumes:
  journal:
  redis:
