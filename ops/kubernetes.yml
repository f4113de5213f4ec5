# Three instances, each with a volume for its journal. The secret `coalescer` holds
# COALESCER_SINK and the tokens. Clients name coalescer-0.coalescer:7420 and so on.
apiVersion: v1
kind: Service
metadata: {name: coalescer}
spec:
  clusterIP: None
  # A record belongs to one instance, so its name must resolve while it restarts.
  publishNotReadyAddresses: true
  selector: {app: coalescer}
  ports:
    - {name: grpc, port: 7420}
    - {name: http, port: 7421}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: coalescer}
spec:
  serviceName: coalescer
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: coalescer}
  template:
    metadata:
      labels: {app: coalescer}
    spec:
      # Otherwise Kubernetes sets COALESCER_* variables of its own for services of that name.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than drain_timeout.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coalescer
          image: coalescer:0.1.0
          args: [serve, --log-format, json]
          envFrom:
            - secretRef: {name: coalescer}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 7421}
          # Probes are answered once the journal is recovered.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 768Mi}
            limits: {memory: 768Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: journal, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: coalescer}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: coalescer}
