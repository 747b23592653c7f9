# Stateless instances in front of a Redis of your own. Push the image, name it below, and make the secret:
#
#   kubectl create secret generic explorank \
#     --from-literal=redis-url=rediss://:PASSWORD@HOST:6379 \
#     --from-literal=admin-key="$(openssl rand -hex 24)" \
#     --from-literal=client-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: explorank
spec:
  replicas: 2
  selector:
    matchLabels: {app: explorank}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: explorank}
    spec:
      # The Service below would otherwise set EXPLORANK_PORT to tcp://ADDRESS:80.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35 # the pause, and then 25 s to finish requests
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: explorank}
      containers:
        - name: explorank
          image: explorank:0.2.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: EXPLORANK_WORKERS
              value: "2" # one for each core requested
            - name: EXPLORANK_TRAIN
              value: "false" # the Deployment explorank-trainer trains, under its own memory limit
            - name: EXPLORANK_REDIS_URL
              valueFrom:
                secretKeyRef: {name: explorank, key: redis-url}
            - name: EXPLORANK_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: explorank, key: admin-key}
            - name: EXPLORANK_CLIENT_KEY
              valueFrom:
                secretKeyRef: {name: explorank, key: client-key}
          # The limit covers both workers' caches and request budgets; see "Sizing" in docs/deployment.md.
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop: # requests keep coming until every node has heard that the pod is going
              exec:
                command: [sleep, "5"]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp # the workers' metrics and heartbeats
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: explorank-trainer
spec:
  replicas: 1
  selector:
    matchLabels: {app: explorank-trainer}
  strategy:
    type: Recreate
  template:
    metadata:
      labels: {app: explorank-trainer}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: explorank:0.2.0
          args: [train, --continuous]
          env:
            - name: EXPLORANK_REDIS_URL
              valueFrom:
                secretKeyRef: {name: explorank, key: redis-url}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 3Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp # a run's sample of the events, while it is read
          emptyDir: {sizeLimit: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: explorank
spec:
  selector: {app: explorank}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: explorank
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: explorank}
