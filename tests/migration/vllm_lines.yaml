# Real command lines, each as its source has it after `vllm serve`, with the shell's variables filled in.
# `means` has some of the settings that it must give. `missing` has, for each flag that is refused, the words with which
# the README lists the feature as missing. `config` is the file that the line names.

- source: The model card of HuggingFaceTB/SmolLM3-3B
  line: HuggingFaceTB/SmolLM3-3B --enable-auto-tool-choice --tool-call-parser=hermes
  means: {tool_call_parser: hermes}
- source: The model card of Qwen/Qwen3-32B
  line: Qwen/Qwen3-32B --enable-reasoning --reasoning-parser deepseek_r1
  means: {reasoning_parser: deepseek_r1}
- source: github.com/deepseek-ai/DeepSeek-R1, README.md
  line: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager
  means: {tensor_parallel_size: 2, max_model_len: 32768, enforce_eager: true}

- source: Qwen's guide to deployment with vLLM
  line: >-
    Qwen/Qwen3-8B --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
    --max-model-len 131072
  means:
    max_model_len: 131072
    hf_overrides: '{"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768, "rope_type": "yarn"}}'
- source: Qwen's guide to deployment with vLLM
  line: Qwen/Qwen3-8B --chat-template ./qwen3_nonthinking.jinja
  means: {chat_template: ./qwen3_nonthinking.jinja}
- source: Qwen's guide to deployment with vLLM
  line: Qwen/Qwen3-8B --reasoning-parser qwen3
  means: {reasoning_parser: qwen3}
- source: Qwen's guide to deployment with vLLM
  line: Qwen/Qwen3-8B --enable-auto-tool-choice --tool-call-parser hermes
  means: {tool_call_parser: hermes}

- source: github.com/vllm-project/recipes, Llama/Llama3.3-70B.md, for Hopper
  line: >-
    nvidia/Llama-3.3-70B-Instruct-FP8 --config Llama3.3_Hopper.yaml --tensor-parallel-size 1 --max-num-seqs 512
    --max-model-len 10240
  config: {kv-cache-dtype: fp8, async-scheduling: true, no-enable-prefix-caching: true, max-num-batched-tokens: 8192}
  means: {kv_cache_dtype: fp8, enable_prefix_caching: false, max_num_batched_tokens: 8192, max_num_seqs: 512}
- source: github.com/vllm-project/recipes, Llama/Llama3.3-70B-ROCm.md
  line: >-
    amd/Llama-3.3-70B-Instruct-FP8-KV/ --tensor-parallel-size 1 --max-num-batched-tokens 32768 --port 8000
    --trust-remote-code --no-enable-prefix-caching --disable-log-requests --gpu_memory_utilization 0.9
    --async-scheduling --load-format safetensors
    --compilation-config '{"cudagraph_mode":"FULL_AND_PIECEWISE", "custom_ops": ["-rms_norm", "-quant_fp8", "-silu_and_mul"]}'
    --kv-cache-dtype fp8
  means: {max_num_batched_tokens: 32768, enable_prefix_caching: false, kv_cache_dtype: fp8}
- source: github.com/vllm-project/recipes, Llama/Llama3.1_AMD.md
  line: meta-llama/Llama-3.1-8B-Instruct --disable-log-requests -tp 1
  means: {model: meta-llama/Llama-3.1-8B-Instruct}
- source: github.com/vllm-project/recipes, Qwen/Qwen3.md
  line: >-
    Qwen/Qwen3-235B-A22B --trust-remote-code -tp 4 --disable-log-requests --swap-space 32
    --distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching
    --gpu-memory-utilization 0.8
  means: {tensor_parallel_size: 4, swap_space: 32, gpu_memory_utilization: 0.8}
- source: github.com/vllm-project/recipes, Qwen/Qwen3Guard-Gen.md
  line: Qwen/Qwen3Guard-Gen-0.6B --max-model-len 32768 --no-enable-prefix-caching --trust-remote-code
  means: {max_model_len: 32768, enable_prefix_caching: false}
- source: github.com/vllm-project/recipes, Google/TranslateGemma.md
  line: >-
    Infomaniak-AI/vllm-translategemma-27b-it --served-model-name translategemma-27b-it --gpu-memory-utilization 0.8
    --host 0.0.0.0 --port 8000
  means: {served_model_name: translategemma-27b-it}
- source: github.com/vllm-project/recipes, Mistral/Ministral-3-Instruct.md
  line: >-
    mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral --config_format mistral --load_format mistral
    --enable-auto-tool-choice --tool-call-parser mistral
  means: {tool_call_parser: mistral, load_format: auto}
- source: github.com/vllm-project/recipes, Qwen/Qwen3-Coder-480B-A35B.md
  line: >-
    Qwen/Qwen3-Coder-480B-A35B-Instruct --tensor-parallel-size 8 --max-model-len 32000 --enable-auto-tool-choice
    --tool-call-parser qwen3_coder
  means: {tool_call_parser: qwen3_coder}
- source: github.com/vllm-project/recipes, Qwen/Qwen3-Coder-480B-A35B.md
  line: >-
    Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice
    --tool-call-parser qwen3_coder
  means: {enable_expert_parallel: true, num_replicas: 8}
- source: github.com/vllm-project/recipes, moonshotai/Kimi-K2.md
  line: >-
    moonshotai/Kimi-K2-Instruct --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8
    --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048 --max-num-seqs 1
    --max-num-batched-tokens 1024 --enable-chunked-prefill --disable-log-requests --kv-cache-dtype fp8
  means: {tensor_parallel_size: 8, pipeline_parallel_size: 2}

- source: github.com/vllm-project/vllm, examples/online_serving/chart-helm/values.yaml
  line: /data/ --served-model-name opt-125m --enforce-eager --dtype bfloat16 --block-size 16 --host 0.0.0.0 --port 8000
  means: {model: /data/, served_model_name: opt-125m, dtype: bfloat16}
- source: github.com/vllm-project/production-stack, tutorials/assets/values-02-basic-config.yaml, with `vllmConfig` as flags
  line: >-
    meta-llama/Llama-3.1-8B-Instruct --no-enable-chunked-prefill --no-enable-prefix-caching --max-model-len 4096
    --dtype bfloat16 --disable-log-requests --gpu-memory-utilization 0.8
  means: {enable_prefix_caching: false, max_model_len: 4096}
- source: github.com/vllm-project/vllm, docs/deployment/k8s.md
  line: mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill --max-num-batched-tokens 1024
  means: {max_num_batched_tokens: 1024}
- source: github.com/vllm-project/vllm, docs/deployment/k8s.md
  line: mistralai/Mistral-7B-Instruct-v0.3 --grpc --port 50051 --trust-remote-code
  missing: {--grpc: gRPC}
