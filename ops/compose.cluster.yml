# Three instances without volumes, on three Kafka brokers, in front of Redis. Set
# COALESCER_ADMIN_TOKEN, then: docker compose -f ops/compose.cluster.yml up --build
name: coalescer-cluster

x-broker: &broker
  KAFKA_PROCESS_ROLES: broker,controller
  KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka-1:9093,2@kafka-2:9093,3@kafka-3:9093
  KAFKA_LOG_DIRS: /var/lib/kafka/data

x-instance: &instance
  build: {context: .., dockerfile: ops/Dockerfile}
  environment:
    COALESCER_JOURNAL: kafka://kafka-1:9092,kafka-2:9092,kafka-3:9092/coalescer
    COALESCER_SINK: redis://redis:6379
    COALESCER_ADMIN_TOKEN: ${COALESCER_ADMIN_TOKEN:?}
  read_only: true
  restart: unless-stopped
  # The topic gets a replica on each broker that is up when it is created.
  depends_on:
    kafka-1: {condition: service_healthy}
    kafka-2: {condition: service_healthy}
    kafka-3: {condition: service_healthy}
    redis: {condition: service_started}

services:
  coalescer-1:
    <<: *instance
    command: [serve, --advertise, "coalescer-1:7420"]
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"]
  coalescer-2:
    <<: *instance
    command: [serve, --advertise, "coalescer-2:7420"]
    ports: ["127.0.0.1:7430:7420"]
  coalescer-3:
    <<: *instance
    command: [serve, --advertise, "coalescer-3:7420"]
    ports: ["127.0.0.1:7440:7420"]
  kafka-1: &kafka
    image: apache/kafka:4.3.0
    environment: {<<: *broker, KAFKA_NODE_ID: 1, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-1:9092"}
    healthcheck: {test: [CMD, nc, -z, localhost, "9092"], interval: 2s, retries: 60}
    volumes: ["kafka-1:/var/lib/kafka/data"]
  kafka-2:
    <<: *kafka
    environment: {<<: *broker, KAFKA_NODE_ID: 2, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-2:9092"}
    volumes: ["kafka-2:/var/lib/kafka/data"]
  kafka-3:
    <<: *kafka
    environment: {<<: *broker, KAFKA_NODE_ID: 3, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-3:9092"}
    volumes: ["kafka-3:/var/lib/kafka/data"]
  redis:
    image: redis:7
    command: [--appendonly, "yes", --appendfsync, always]
    volumes: ["redis:/data"]

volumes:
  kafka-1:
  kafka-2:
  kafka-3:
  redis:
