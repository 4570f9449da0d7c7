# DeepSeek V3 on two pods of eight H100s, with a pipeline stage in each. docs/kubernetes.md makes the two secrets.
models:
  - model: deepseek-ai/DeepSeek-V3
    served_model_name: deepseek-v3
    tensor_parallel_size: 8
    pipeline_parallel_size: 2
    nnodes: 2
    enable_expert_parallel: true
    max_model_len: 65536
    recovery_timeout_s: 3600
    max_surge_percent: 0  # an update then needs no 16 spare GPUs, and requests wait for it

hubToken:
  secret: hub-token
apiKeys:
  secret: api-keys

cache:
  claim:
    size: 800Gi  # one revision
    storageClassName: ""  # name a class that offers ReadWriteMany, unless the default one does

workers:
  loadSeconds: 2400
