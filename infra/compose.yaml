# dujour on one host. `infra/make-env WORKSPACE` writes the variables that this needs.
name: dujour

x-service: &service
  restart: unless-stopped
  init: true
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 20m, max-file: "5" }

x-health: &health
  interval: 15s
  timeout: 30s
  retries: 5
  start_period: 3m

x-workspace: &workspace ${WORKSPACE:?run infra/make-env}:/workspace

x-build: &build
  context: ..
  dockerfile: infra/Dockerfile
  args:
    UID: ${WORKSPACE_UID:?run infra/make-env}

x-dujour-environment: &dujour-environment
  DUJOUR__FEATURES__REDIS: redis:6379,password=$${REDIS_PASSWORD}
  DUJOUR__SERVING__MODEL_SERVER: model-server:8500
  DUJOUR__SERVING__MODEL_SERVER_PATH: /workspace/store/releases
  DUJOUR__STORAGE__CACHE: .
  REDIS_PASSWORD: ${REDIS_PASSWORD:?run infra/make-env}
  # From the shell or .env, where they are set.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-airflow: &airflow
  <<: *service
  build:
    <<: *build
    target: airflow
  volumes: [*workspace, "airflow:/opt/airflow"]
  environment:
    <<: *dujour-environment
    AIRFLOW_PASSWORD: ${AIRFLOW_PASSWORD:?run infra/make-env}
    AIRFLOW__API__BASE_URL: ${AIRFLOW_URL:-http://127.0.0.1:8080}
    AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET_KEY:?run infra/make-env}
    AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_JWT_SECRET:?run infra/make-env}
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY: ${AIRFLOW_FERNET_KEY:?run infra/make-env}
    AIRFLOW__CORE__PARALLELISM: 8
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /opt/airflow/passwords.json
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql://airflow:${POSTGRES_PASSWORD:?run infra/make-env}@postgres:5432/airflow
    DB_PASSWORD: # For `database.url`, from the shell or .env.
  depends_on:
    airflow-setup: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

services:
  postgres:
    <<: *service
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run infra/make-env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]

  redis:
    <<: *service
    image: redis:7.4
    user: redis
    command: [sh, -c, 'echo "requirepass $$REDISCLI_AUTH" | redis-server - --appendonly yes --appendfsync always']
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run infra/make-env}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  airflow-setup:
    <<: *airflow
    restart: "no"
    command:
      - sh
      - -c
      - >-
        umask 077 && printf '{"admin": "%s"}' "$$AIRFLOW_PASSWORD" >/opt/airflow/passwords.json && airflow db migrate
    depends_on:
      postgres: { condition: service_healthy }

  airflow:
    <<: *airflow
    command: [airflow, api-server, --port, "8080"]
    ports: ["${AIRFLOW_ADDRESS:-127.0.0.1}:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8080/api/v2/version').raise_for_status()"]

  airflow-scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

  airflow-dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  api:
    <<: *service
    build:
      <<: *build
      target: api
    environment: *dujour-environment
    volumes: [*workspace]
    ports: ["${API_ADDRESS:-127.0.0.1}:8000:8000"]
    depends_on:
      redis: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/health/live').raise_for_status()"]

  model-server:
    <<: *service
    image: tensorflow/serving:2.21.0
    user: ${WORKSPACE_UID:?run infra/make-env}
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --model_config_file=/workspace/store/models.config
      - --model_config_file_poll_wait_seconds=5
      - --allow_version_labels_for_unavailable_models
      - --max_num_load_retries=0 # A retry blocks every other load for a minute.
      - --enable_batching
      - --batching_parameters_file=/workspace/store/batching.config
    volumes: ["${WORKSPACE:?run infra/make-env}/store:/workspace/store:ro"]
    depends_on:
      api: { condition: service_healthy } # which writes the config
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8500"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    user: nobody
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [metrics_key]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/healthy"]

secrets:
  metrics_key:
    environment: METRICS_KEY

volumes:
  airflow:
  postgres:
  prometheus:
  redis:
