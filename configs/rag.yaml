# Retrieval on this machine's CPU: a chat model, an embedder and a reranker behind one address.
#   serve run configs/rag.yaml      or      rayllm serve configs/rag.yaml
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
        - model: HuggingFaceTB/SmolLM2-360M-Instruct
          served_model_name: chat
          device: cpu
        - model: sentence-transformers/all-MiniLM-L6-v2
          served_model_name: embedder
          device: cpu
        - model: cross-encoder/ms-marco-MiniLM-L6-v2
          served_model_name: reranker
          device: cpu
