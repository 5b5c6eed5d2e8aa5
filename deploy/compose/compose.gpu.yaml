# Gives the worker a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up -d
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
