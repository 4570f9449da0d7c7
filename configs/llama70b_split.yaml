# Llama 3.3 70B for long prompts, on eight H100s or H200s: four compute prompts, and four decode. Set HF_TOKEN.
#   serve run configs/llama70b_split.yaml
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
        - model: meta-llama/Llama-3.3-70B-Instruct
          device: cuda
          tensor_parallel_size: 4
          num_replicas: 1  # decoders
          max_model_len: 65536
          prefill_config:
            num_replicas: 1
            min_prompt_tokens: 2048  # a prompt with less left to compute stays on the decoder
            connector: nccl  # from GPU to GPU. tcp goes through host memory
