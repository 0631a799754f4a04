# Serves a repository from `opgraft triton`, which the claim `opgraft-models` must hold.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opgraft-triton
spec:
  replicas: 2
  # A new pod needs a free GPU, so an old one goes first.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: opgraft-triton }
  template:
    metadata:
      labels: { app: opgraft-triton }
    spec:
      automountServiceAccountToken: false
      # Longer than Triton's own 30 s wait for requests in flight.
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000 }
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:26.04-py3
          # Take these from the command that `opgraft triton` prints.
          args:
            - tritonserver
            - --model-repository=/models
          env:
            - { name: ORT_DISABLE_TELEMETRY, value: "1" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { nvidia.com/gpu: 1, memory: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: opgraft-models, readOnly: true }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: opgraft-triton
spec:
  selector: { app: opgraft-triton }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
