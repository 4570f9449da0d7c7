# docs/kubernetes.md is the guide. values-llama70b.yaml and values-cpu.yaml are files to start from.

# Each entry takes the model settings of docs/configuration.md, and gets a group of pods of its own.
# `device` is cuda unless it says cpu. An entry's `workers` replaces keys of `workers` below, for that model.
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct

# The service settings of docs/configuration.md. Drain times and grace periods follow from `shutdown_timeout_s`.
settings:
  shutdown_timeout_s: 600

image:  # built from deploy/Dockerfile
  repository: rayllm
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []
  rayVersion: 2.61.0

# Secrets are named here, never given.
hubToken:  # for gated models
  secret: ""
  key: token
apiKeys:  # one to a line
  secret: ""
  key: keys
  allowNone: false  # lets the API be reached from outside the cluster without any
rayToken:  # for Ray's own ports, under the key auth_token. Default: KubeRay makes one for each Ray cluster
  secret: ""

# Downloaded models. With neither of these, each new pod downloads its model to its node's disk.
cache:
  claim:  # one for all pods, so its class must offer ReadWriteMany. It outlives the release
    size: ""
    storageClassName: ""
    chown: false  # root gives the volume to the pods' user, for a class that ignores fsGroup. `restricted` forbids it
  volume: {}  # or any volume, such as {persistentVolumeClaim: {claimName: models}}

# The pods of each model. One holds tensor_parallel_size * pipeline_parallel_size / nnodes ranks.
workers:
  cpuPerRank: 4  # the pod gets 1 more, for the driver and Ray
  memoryGiBPerRank: 16  # the pod gets 3 more, and each rank's `swap_space`
  gpuResource: nvidia.com/gpu  # a taint of this name is tolerated
  loadSeconds: 900  # from asking for a pod until its model serves. An evicted pod serves on for this long
  idleSeconds: 300  # before a pod without a replica is removed
  maxPods: 64
  resources: {}  # laid over the computed ones. With `nnodes`, ask for RDMA here, as in {limits: {rdma/hca: 1}}
  nodeSelector: {}
  tolerations: []
  annotations: {}
  podSpec: {}  # other fields of the pod, such as affinity, runtimeClassName and priorityClassName

# The pods that hold clients' connections, the supervisors and the ledger. With 0, the head does that.
frontend:
  replicas: 2  # each holds one ingress replica
  maxPods: 32  # Ray adds pods during an update, and for `ingress_autoscaling_config`
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  annotations: {}
  podSpec: {}

head:
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  annotations: {}
  podSpec: {}
  faultTolerance:  # with a Redis, serving goes on while the head is replaced
    redisAddress: ""  # HOST:PORT
    username: ""
    password:
      secret: ""
      key: password

# For every pod.
env: {}  # NAME: text, or NAME: {secretKeyRef: ...}
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # laid over those that make ingress-nginx pass streams and long prompts

# These need the Prometheus Operator.
monitoring:
  enabled: false  # the service's /metrics once, and Ray's metrics from each pod
  alerts: false
  interval: 10s
  labels: {}  # those that your Prometheus selects by, such as {release: kube-prometheus-stack}
  apiKey:  # one key, for /metrics. It is not needed with `public_metrics`
    secret: ""
    key: key

networkPolicy:
  enabled: false
  clients: []  # peers that may reach the API. Default: any
  operator:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: kuberay-operator}}
  prometheus:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

disruptionBudget:
  enabled: false  # evictions leave all but one of a group's fewest pods, and a head that lacks `faultTolerance`
