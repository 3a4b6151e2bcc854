# Pods opt in with spec.schedulerName. It also names the leader's lease.
schedulerName: snugfit
replicas: 2

# Build it from the Dockerfile, and push it where the cluster can pull it.
image:
  repository: snugfit
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}

# snugfit's config file. See docs/configuration.md.
config: {}
# For the extender's container, such as PF_GPU_IDX.
env: []

scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # the cluster's own version
  resources:
    requests: {cpu: 200m, memory: 256Mi}

# Lets snugfit patch nodes, to take the lock that HAMi's agent needs.
hami:
  enabled: false
# Lets snugfit read Koordinator's CPU ratio model. Its namespace must exist.
koordinator:
  enabled: false

# Runs `snugfit defrag --watch`, which evicts pods to make room. See docs/making-room.md.
defrag:
  enabled: false
  apply: true  # false only reports, and gets no right to change anything
  afterSeconds: 300
  movesPerHour: 10
  timeoutSeconds: 120
  emptyBelowPercent: 0  # 0 empties no node
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}

# These two need the Prometheus operator.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

priorityClassName: ""
nodeSelector: {}
tolerations: []
