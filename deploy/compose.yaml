# Three nodes, the demo, Prometheus and Grafana. The dashboard is then at http://127.0.0.1:3000.
#   docker compose --file deploy/compose.yaml up --build
# Every user of a Linux host reaches its containers, so the nodes ask for certificates. Only metrics are published.
name: kvtrie

x-caller: &caller
  KVTRIE_TLS_CA: /etc/kvtrie/tls/ca.crt
  KVTRIE_TLS_CERT: /etc/kvtrie/tls/tls.crt
  KVTRIE_TLS_KEY: /etc/kvtrie/tls/tls.key
  KVTRIE_TLS_SERVER_NAME: nodes.kvtrie.internal

x-node: &node
  build: {context: .., dockerfile: deploy/Dockerfile}
  depends_on:
    certificates: {condition: service_completed_successfully}
  environment:
    <<: *caller  # For the health check, and an operator's commands through `docker compose exec`.
    KVTRIE_SERVE_LISTEN: 0.0.0.0:7420
    KVTRIE_SERVE_METRICS_LISTEN: 0.0.0.0:9420
    KVTRIE_SERVE_PEERS: node-1:7420,node-2:7420,node-3:7420
    KVTRIE_SERVE_TLS_CA: /etc/kvtrie/tls/ca.crt
    KVTRIE_SERVE_TLS_CERT: /etc/kvtrie/tls/tls.crt
    KVTRIE_SERVE_TLS_KEY: /etc/kvtrie/tls/tls.key
    KVTRIE_SERVE_TLS_SERVER_NAME: nodes.kvtrie.internal
    KVTRIE_SERVE_DATA_DIR: /var/lib/kvtrie/data
    KVTRIE_SERVE_MEMORY: 256MiB
    KVTRIE_SERVE_DISK: 1GiB
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 60s
  healthcheck:
    test: [CMD, kvtrie, status, "127.0.0.1:7420", --timeout=1s]
    interval: 5s

services:
  certificates:
    build: {context: .., dockerfile: deploy/Dockerfile}
    entrypoint: [sh, /make-certificates.sh]
    command: [/tls/nodes, nodes.kvtrie.internal, /tls/demo, demo.kvtrie.internal]
    user: "0:0"  # A new volume is root's.
    network_mode: none
    volumes: ["./make-certificates.sh:/make-certificates.sh:ro", "nodes-tls:/tls/nodes", "demo-tls:/tls/demo"]

  node-1:
    <<: *node
    command: [serve, "--advertise=node-1:7420"]
    volumes: ["node-1:/var/lib/kvtrie", "nodes-tls:/etc/kvtrie/tls:ro"]
  node-2:
    <<: *node
    command: [serve, "--advertise=node-2:7420"]
    volumes: ["node-2:/var/lib/kvtrie", "nodes-tls:/etc/kvtrie/tls:ro"]
  node-3:
    <<: *node
    command: [serve, "--advertise=node-3:7420"]
    volumes: ["node-3:/var/lib/kvtrie", "nodes-tls:/etc/kvtrie/tls:ro"]

  demo:
    build: {context: .., dockerfile: deploy/Dockerfile, target: demo}
    command: ["--address=node-1:7420", --keep-going, "--metrics-listen=0.0.0.0:9420"]
    init: true
    environment: *caller
    volumes:
      - demo:/home/kvtrie  # The model and its profile.
      - demo-tls:/etc/kvtrie/tls:ro
    depends_on:
      node-1: {condition: service_healthy}
      node-2: {condition: service_healthy}
      node-3: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v2.42.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../charts/kvtrie/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone may view, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/kvtrie.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/kvtrie.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/kvtrie.yaml:ro
      - ../charts/kvtrie/files/dashboard.json:/etc/dashboards/kvtrie.json:ro

volumes: {node-1: {}, node-2: {}, node-3: {}, demo: {}, nodes-tls: {}, demo-tls: {}}
