# Llama 3.3 70B for long prompts: pods of four GPUs that compute prompts, and others that decode. Each kind scales alone.
# docs/kubernetes.md makes the two secrets.
models:
  - model: meta-llama/Llama-3.3-70B-Instruct
    served_model_name: llama-70b
    tensor_parallel_size: 4
    max_model_len: 65536
    recovery_timeout_s: 1800
    autoscaling_config: {min_replicas: 1, max_replicas: 2}
    prefill_config:
      autoscaling_config: {min_replicas: 1, max_replicas: 4}
      min_prompt_tokens: 2048

hubToken:
  secret: hub-token
apiKeys:
  secret: api-keys

cache:
  claim:
    size: 300Gi  # two revisions of 131 GiB
    storageClassName: ""  # name a class that offers ReadWriteMany, unless the default one does

workers:
  loadSeconds: 1200
