# A model, and a deployment that calls it. From the repository's root:
#   rayllm serve examples/composed.yaml
#   curl 'http://127.0.0.1:8000/story?topic=whales'
controller_options:
  runtime_env: &fast_path  # as in configs/local.yaml
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: rayllm.serve:configure_proxies

applications:
  - name: rayllm
    import_path: rayllm.serve:build_app
    runtime_env: *fast_path
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: smol

  - name: writer
    import_path: examples.composed:app
    runtime_env: *fast_path
    route_prefix: /story
