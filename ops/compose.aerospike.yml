# One Aerospike node to try coalescer on, as aerospike://127.0.0.1:3000/test
name: coalescer-aerospike
services:
  aerospike:
    image: aerospike/aerospike-server:8.0.0.15
    command: [asd, --config-file, /opt/coalescer/aerospike.conf]
    ports: ["127.0.0.1:3000:3000"]
    ulimits: {nofile: 20000}
    configs:
      - {source: aerospike, target: /opt/coalescer/aerospike.conf}
configs:
  aerospike:
    content: |
      service {
        cluster-name coalescer
      }
      logging {
        console {
          context any info
        }
      }
      network {
        service {
          address any
          access-address 127.0.0.1
          port 3000
        }
        heartbeat {
          mode mesh
          port 3002
        }
        fabric {
          port 3001
        }
      }
      namespace test {
        replication-factor 1
        nsup-period 120
        storage-engine memory {
          data-size 1G
        }
      }
