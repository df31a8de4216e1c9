# Serves a repository, and validates it there:
#   REPO=../model_repos/x docker compose -f docker/compose.yaml up triton
#   REPO=../model_repos/x docker compose -f docker/compose.yaml run --rm validate
services:
  triton:
    image: ${BASE:-nvcr.io/nvidia/tritonserver:25.06-py3}
    command: [tritonserver, --model-repository=/models]
    shm_size: 2gb
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes: ["${REPO:-../model_repos/example}:/models:ro"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/v2/health/ready"]
      interval: 2s
      retries: 300
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  validate:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${BASE:-nvcr.io/nvidia/tritonserver:25.06-py3}
    command: [validate, /models, --server, "grpc://triton:8001", --results, /tmp/results]
    volumes: ["${REPO:-../model_repos/example}:/models:ro"]
    depends_on:
      triton: {condition: service_healthy}
