# A pod to run `inferq keys` in, since no coordinator starts before the first key exists.
# A key that `kubectl exec` prints stays out of the cluster's logs.
apiVersion: v1
kind: Pod
metadata:
  name: inferq-keys
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  # Or a Service named inferq would set INFERQ_PORT, which is an option.
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    fsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: keys
      image: inferq-coordinator:0.1.0
      command: [sleep, "3600"]
      env:
        - name: INFERQ_DATABASE_URL
          valueFrom:
            secretKeyRef: {name: inferq-storage, key: database-url}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
