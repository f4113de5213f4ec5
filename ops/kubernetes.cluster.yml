# A cluster without volumes. The secret `coalescer` holds COALESCER_JOURNAL, COALESCER_SINK and the
# tokens, an admin token among them. Clients name coalescer:7420.
apiVersion: v1
kind: Service
metadata: {name: coalescer}
spec:
  selector: {app: coalescer}
  ports:
    - {name: grpc, port: 7420}
    - {name: http, port: 7421}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coalescer}
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: coalescer}
  template:
    metadata:
      labels: {app: coalescer}
    spec:
      # Otherwise Kubernetes sets COALESCER_* variables of its own for services of that name.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coalescer
          image: coalescer:0.1.0
          args: [serve, --log-format, json, --advertise, "$(POD_IP):7420"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          envFrom:
            - secretRef: {name: coalescer}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 7421}
          # Probes are answered once Kafka has been reached.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: coalescer}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: coalescer}
