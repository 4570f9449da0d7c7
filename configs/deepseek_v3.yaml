# DeepSeek V3 on two nodes of eight H100s, with a pipeline stage on each. Join them with `ray start` first.
#   serve run configs/deepseek_v3.yaml
# To listen beyond this machine, change `host` and set RAYLLM_API_KEYS. This layout has never run on GPUs.
http_options:
  host: 127.0.0.1
  port: 8000

# Serve's fast path. It reads these before any of rayllm's code has run, in the controller and in the application.
controller_options:
  runtime_env: &fast_path
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"  # HAProxy in front, in place of Serve's Python proxy
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"  # direct calls behind it
      # Makes HAProxy notice hang-ups, follow rayllm's limits, answer 503 until the API is up, and recover in seconds.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: rayllm.serve:configure_proxies

applications:
  - name: rayllm
    import_path: rayllm.serve:build_app
    runtime_env: *fast_path
    args:
      models:
        - model: deepseek-ai/DeepSeek-V3
          device: cuda
          tensor_parallel_size: 8  # within a node, over NVLink
          pipeline_parallel_size: 2  # a token crosses between the nodes once
          nnodes: 2
          enable_expert_parallel: true  # each GPU has 32 whole experts of each of its layers
          max_model_len: 65536
