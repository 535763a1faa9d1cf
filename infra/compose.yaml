# Ray, MLflow, PostgreSQL and S3 on one machine. Secrets come from the environment, and none has a default:
#   for name in RAY_AUTH_TOKEN POSTGRES_PASSWORD S3_SECRET_KEY MLFLOW_PASSWORD MLFLOW_SECRET_KEY; do
#     export $name=$(openssl rand -hex 32); done        # keep them: the volumes remember the passwords
#   docker compose -f infra/compose.yaml up --build --wait
#   tilewright submit conf/quickstart.toml --address http://127.0.0.1:8265 --store s3://tilewright/runs
# Three ports are published, on loopback only, and each asks for a token, a password or a signature.
name: tilewright

x-image: &image
  image: tilewright:cpu
  build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
  init: true

x-s3: &s3
  AWS_ACCESS_KEY_ID: tilewright
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set S3_SECRET_KEY}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

services:
  head:
    <<: *image
    command: >-
      ray start --head --block --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0 --disable-usage-stats
    environment:
      <<: *s3
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?set MLFLOW_PASSWORD}
    configs:  # with this file, Ray does not ask the clouds' metadata services where it is
      - {source: ray-bootstrap, target: /home/ray/ray_bootstrap_config.yaml}
    shm_size: 2gb
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, --address, "head:6379"]
      interval: 30s
      start_period: 30s
      start_interval: 2s
    depends_on:
      mlflow: {condition: service_healthy}

  # One worker has the machine's cores. A second needs a `cpuset` that the first leaves free.
  worker:
    <<: *image
    command: ray start --block --address=head:6379
    environment:
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN}
    shm_size: 2gb
    depends_on:
      head: {condition: service_healthy}

  mlflow:
    <<: *image
    command: >-
      mlflow server --app-name basic-auth --host 0.0.0.0 --port 5000 --workers 2
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000 --artifacts-destination s3://tilewright/artifacts
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow@postgres/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?set MLFLOW_PASSWORD}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set MLFLOW_SECRET_KEY}
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
    working_dir: /data  # where it keeps its users
    volumes: ["mlflow-users:/data"]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:5000/health"]
      interval: 30s
      start_period: 60s
      start_interval: 2s
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, mlflow]
      interval: 5s

  # Only the S3 gateway, which checks signatures, listens beyond the container's loopback.
  s3:
    image: chrislusf/seaweedfs:3.97
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -s3.config=/etc/s3.json
    configs:
      - {source: s3-keys, target: /etc/s3.json}
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]

  bucket:
    <<: *image
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "tilewright" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="tilewright")
    environment:
      <<: *s3
      AWS_MAX_ATTEMPTS: "10"
    depends_on: [s3]

configs:
  ray-bootstrap:
    content: "{}"
  s3-keys:
    content: |
      {"identities": [{"name": "tilewright", "actions": ["Admin", "Read", "Write", "List"],
        "credentials": [{"accessKey": "tilewright", "secretKey": "${S3_SECRET_KEY:?set S3_SECRET_KEY}"}]}]}

volumes:
  mlflow-users:
  postgres:
  s3:
