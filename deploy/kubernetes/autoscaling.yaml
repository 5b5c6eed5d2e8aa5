# Needs the Prometheus Operator and KEDA.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inferq-coordinator
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: inferq-coordinator}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: inferq-metrics, key: key}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: inferq-worker
spec:
  scaleTargetRef: {name: inferq-worker}
  # With 0, no GPU is held for an empty queue, but only jobs and batches wake a worker.
  minReplicaCount: 1
  maxReplicaCount: 8
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A model takes minutes to load, so a short lull should not cost a worker.
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Every coordinator reports the whole queue, hence max. Running jobs count, or workers
        # would be removed for having taken the last of the waiting ones.
        query: >-
          max(inferq_jobs_waiting{model="HuggingFaceTB/SmolLM2-135M-Instruct"})
          + max(inferq_jobs_running{model="HuggingFaceTB/SmolLM2-135M-Instruct"})
        # Jobs for each worker.
        threshold: "500"
