apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-coordinator
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: inferq-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferq-coordinator}
    spec:
      # Or a Service named inferq would set INFERQ_PORT, which is an option.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: inferq-coordinator:0.1.0
          args: [serve]
          env:
            - {name: INFERQ_LOG_FORMAT, value: json}
            - name: INFERQ_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: inferq-storage, key: database-url}
            - name: INFERQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: inferq-storage, key: redis-url, optional: true}
          ports:
            - {name: http, containerPort: 5000}
          # The port answers only after a migration, which may take minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests still arrive until every node has dropped this pod from the Service.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: inferq
spec:
  selector: {app.kubernetes.io/name: inferq-coordinator}
  ports:
    - {name: http, port: 5000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferq-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: inferq-coordinator}
