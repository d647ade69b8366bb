# Grafana, PostgreSQL, S3 and a Ray head on one machine. docs/guides/dashboards.md has the commands.
# Every port is on loopback, and nothing starts until each secret is set in the environment.
name: tidetune

x-image: &image
  image: tidetune:local
  pull_policy: never

x-database: &database
  TIDETUNE_DB: postgresql://tidetune@postgres/tidetune
  PGPASSWORD: ${PGPASSWORD:?set it to a new password for PostgreSQL}

x-reader: &reader
  TIDETUNE_READER_PASSWORD: ${TIDETUNE_READER_PASSWORD:?set it to a new password for the read-only role}

x-bucket-keys: &bucket-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it to a new key name for the bucket}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it to a new secret for the bucket}

services:
  postgres:
    image: postgres:18.6-alpine
    environment:
      POSTGRES_USER: tidetune
      POSTGRES_DB: tidetune
      POSTGRES_PASSWORD: ${PGPASSWORD:?set it to a new password for PostgreSQL}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 256m
    healthcheck:
      # Over TCP, since the image's first, temporary server answers only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tidetune]
      interval: 2s
      retries: 30
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.48
    environment:
      <<: *bucket-keys
      S3_BUCKET: tidetune
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped

  # Runs once at each start: the tables, the views, the read-only role and Grafana's files.
  setup:
    <<: *image
    build:
      context: ../..
      dockerfile: cluster/deploy/Dockerfile
    user: root # a new volume belongs to root
    command: [sh, -c, "tidetune dashboards reader && tidetune dashboards export /provisioning"]
    environment:
      <<: [*database, *reader]
    volumes: ["provisioning:/provisioning"]
    depends_on:
      postgres: {condition: service_healthy}

  grafana:
    image: grafana/grafana:13.3.1
    environment:
      <<: *reader
      TIDETUNE_DB_ADDRESS: postgres:5432
      TIDETUNE_DB_NAME: tidetune
      TIDETUNE_DB_SSLMODE: disable
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:?set it to a new password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/tidetune/tidetune-searches.json
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["grafana:/var/lib/grafana", "provisioning:/etc/grafana/provisioning:ro"]
    depends_on:
      setup: {condition: service_completed_successfully}
    restart: unless-stopped

  ray:
    <<: *image
    command: [ray, start, --head, --dashboard-host=0.0.0.0, --block]
    environment:
      <<: [*database, *bucket-keys]
      TIDETUNE_STORE: s3://tidetune/runs
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_DEFAULT_REGION: us-east-1
      GRAFANA_URL: http://127.0.0.1:3000
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a new token for submitting jobs}
    ports: ["127.0.0.1:8265:8265"]
    shm_size: ${RAY_SHARED_MEMORY:-4g} # the object store, which holds the decoded shards
    init: true
    depends_on:
      setup: {condition: service_completed_successfully}
      s3: {condition: service_started}
    restart: unless-stopped

volumes:
  grafana:
  postgres:
  provisioning:
  s3:
