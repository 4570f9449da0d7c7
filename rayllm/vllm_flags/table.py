"""The flags of vLLM's that are no setting of rayllm's, and either have no effect or are refused.

`name` is a switch, `name=` takes a value, and `name=...` takes several. In `REFUSED`, `name=a|b` is accepted with those
values, which ask for nothing that is missing; so is a switch that is turned off.
"""

from dataclasses import dataclass
from typing import Literal

Arity = Literal["switch", "value", "values"]

# A flag belongs here only if replies are the same without it, and nothing that it would guard is left open.
HARMLESS = {
    "No code from a model's repository is ever run": "trust_remote_code code_revision=",
    "Tool calls and reasoning are always parsed": "enable_auto_tool_choice enable_reasoning",
    "Tools are never shown to the model under `tool_choice: none`": "exclude_tools_when_tool_choice_none",
    "Structured output is always on, with llguidance": """
        guided_decoding_backend= guided_decoding_disable_fallback""",
    "Prefill is always chunked, and `max_step_time_s` bounds how long it holds up other requests": """
        enable_chunked_prefill long_prefill_token_threshold= long_prefill_token_threshold_adaptive
        max_num_partial_prefills= max_long_partial_prefills= prefill_schedule_interval= max_num_scheduled_tokens=""",
    "rayllm's scheduler always runs a step ahead, and always heeds a request's `priority`": """
        async_scheduling scheduling_policy= num_scheduler_steps= multi_step_stream_outputs disable_async_output_proc
        scheduler_delay_factor= scheduler_reserve_full_isl preemption_mode= watermark= performance_mode=
        max_num_active_seqs= num_lookahead_slots= stream_interval=""",
    "rayllm lays out its KV cache itself": """
        block_size= use_v2_block_manager prefix_caching_hash_algo= prefix_cache_retention_interval=
        prefix_match_unit= disable_hybrid_kv_cache_manager disable_sliding_window enable_extensible_kv_cache
        kv_sharing_fast_prefill swa_bounded_replay kv_offloading_backend=""",
    "An FP8 cache takes its scales from the checkpoint": "calculate_kv_scales",
    "CUDA graphs follow from `max_num_seqs`, and `enforce_eager` turns them off": """
        compilation_config= optimization_level= cudagraph_capture_sizes=... cuda_graph_sizes=...
        max_cudagraph_capture_size= max_seq_len_to_capture= max_context_len_to_capture=""",
    "rayllm has its own kernels, and `kernels` chooses among them": """
        attention_backend= attention_config= kernel_config= moe_backend= linear_backend= ir_op_priority=
        disable_cascade_attn enable_flashinfer_autotune monokernel override_attention_dtype= use_fp64_gumbel
        enable_batch_sharded_sampling sparse_indexer_topk_backend= allow_deprecated_quantization enable_hc_sp""",
    "Ray places the workers, and `nnodes` spreads them over nodes": """
        distributed_executor_backend= worker_use_ray engine_use_ray master_addr= master_port= numa_bind
        numa_bind_nodes=... numa_bind_cpus=... ray_workers_use_nsight data_parallel_backend=
        data_parallel_size_local= data_parallel_address= data_parallel_rpc_port= data_parallel_supervisor_port=
        dp_sync_interval= dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold= disable_nccl_for_dp_synchronization enable_shm_tensor_arena
        shm_tensor_arena_slots= shm_tensor_arena_slot_mb=""",
    "Recovery is always on, and `step_timeout_s` and `progress_timeout_s` are its deadlines": """
        enable_fault_tolerance fault_tolerance_config= watchdog_config= distributed_timeout_seconds=
        cpu_distributed_timeout_seconds=""",
    "Weights are read from safetensors, by rayllm's own loader": """
        safetensors_load_strategy= safetensors_prefetch_num_threads= safetensors_prefetch_block_size=
        ignore_patterns=... model_loader_extra_config= max_parallel_loading_workers= use_tqdm_on_load
        pt_load_map_location=""",
    "The model's Hugging Face files are read: config.json, tokenizer.json and its chat template": "config_format=",
    "Text is handled in the ingress, and `num_ingress_replicas` adds more": """
        tokenizer_pool_size= tokenizer_pool_type= tokenizer_pool_extra_config= renderer_num_workers=
        disable_frontend_multiprocessing h11_max_incomplete_event_size= h11_max_header_count=""",
    "Replies always have an id and count cached tokens": "enable_prompt_tokens_details enable_request_id_headers",
    "The log has one line for each request, with its prompt only under `enable_log_requests`, and never its reply": """
        disable_log_requests max_log_len= disable_log_stats aggregate_engine_logging uvicorn_log_level= log_level=
        disable_uvicorn_access_log disable_access_log_for_endpoints= log_config_file= logging_config=
        log_error_stack enable_log_outputs enable_log_deltas enable_logging_iteration_details""",
    "rayllm's own metrics, request records and spans are always complete": """
        collect_detailed_traces=... enable_server_load_tracking enable_per_request_metrics kv_cache_metrics
        kv_cache_metrics_sample= cudagraph_metrics enable_mfu_metrics show_hidden_metrics_for_version=
        custom_histogram_buckets= enable_layerwise_nvtx_tracing jit_monitor_mode= jit_monitor_verbose
        fingerprint_mode= fingerprint_value= per_request_spec_decode_metrics=""",
    "There are no Swagger pages, only /openapi.json": "disable_fastapi_docs enable_offline_docs",
    "Routes are served at /, for a proxy that strips the prefix. Otherwise set `route_prefix` in a Serve config": """
        root_path=""",
    "Keys travel in headers, and rayllm reads no cookies": "allow_credentials",
    "No `VLLM_*` variable tunes rayllm": "fail_on_environ_validation",
    "Images come as data URLs or from `allowed_media_domains`, and every rank runs transformers' vision tower": """
        allowed_local_media_path= media_io_kwargs= mm_processor_cache_gb= mm_processor_cache_type= mm_processor_device=
        disable_mm_preprocessor_cache mm_hasher_algorithm= mm_shm_cache_max_object_size_mb= mm_encoder_tp_mode=
        mm_encoder_attn_backend= mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_tensor_ipc= mm_encoder_fp8_scale_save_margin= mm_ipc_gpu_memory_gb= mm_device_do_normalize
        interleave_mm_strings skip_mm_profiling disable_chunked_mm_input enable_mm_processor_stats
        video_pruning_rate= video_pruning_method= enable_flash_late_interaction""",
    "An adapter is applied whole, in the activations' type, or is refused when it is loaded": """
        lora_dtype= lora_extra_vocab_size= lora_target_modules=... fully_sharded_loras enable_lora_bias
        long_lora_scaling_factors=... specialize_active_lora max_lora_cls_labels= enable_tower_connector_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras""",
    "It tunes a feature that is not in use": """
        max_prompt_adapters= max_prompt_adapter_token= all2all_backend= eplb_config= expert_placement_strategy=
        enable_ep_weight_filter elastic_ep_max_dp_size= enable_dbo ubatch_size= dbo_decode_token_threshold=
        dbo_prefill_token_threshold= dcp_comm_backend= dcp_q_replicate dcp_kv_cache_interleave_size=
        cp_kv_cache_interleave_size= offload_backend= cpu_offload_params=... offload_params=...
        offload_num_in_group= offload_prefetch_step= sleep_mode_backend= sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names=... enable_cumem_allocator enable_nccl_comm_suspend
        ssl_ciphers= enable_ssl_refresh""",
    "A draft model is sharded over the same ranks as the model": "speculative_draft_tensor_parallel_size=",
    "Recurrent state is always kept in float32, by rayllm's own kernels, and is always cached at checkpoints": """
        mamba_backend= mamba_config= mamba_block_size= mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_cache_mode=
        mamba_ssu_algorithm= mamba_cache_philox_rounds= enable_mamba_cache_stochastic_rounding use_replayssm
        enable_mamba_shared_prefix_checkpoint replayssm_buffer_len= gdn_prefill_backend=""",
    "It concerns model families that rayllm does not load": """
        kda_prefill_backend= kda_decode_backend= engram_config= diffusion_config= cohere_format=
        cohere_is_reasoning_model""",
}

REFUSED = {
    "The only adapters are those of `lora_modules`, which a request names as its `model`": """
        default_mm_loras= qlora_adapter_name_or_path= enable_prompt_adapter prompt_adapters=...""",
    "There is no context parallelism. Use `tensor_parallel_size` or `pipeline_parallel_size`": """
        decode_context_parallel_size=1 prefill_context_parallel_size=1""",
    "With `enable_expert_parallel`, each expert stays on one rank": """
        enable_eplb enable_elastic_ep""",
    "rayllm moves KV blocks itself. Set `prefill_config` for replicas that compute prompts, or `swap_space`": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_manager_config= tokens_only""",
    "One command serves a whole Ray cluster. Join the other nodes with `ray start`, and use `serve run`": """
        headless node_rank=0 data_parallel_rank= data_parallel_start_rank=0 data_parallel_hybrid_lb
        data_parallel_external_lb data_parallel_multi_port_external_lb""",
    "A prompt is text and images, and never vectors": """
        enable_prompt_embeds enable_mm_embeds mm_encoder_only""",
    "Weights stay on the device. Set `quantization`, or raise `tensor_parallel_size`": """
        cpu_offload_gb=0 offload_group_size=0""",
    "Set `kv_cache_memory_bytes`, because rayllm's blocks are not vLLM's": "num_gpu_blocks_override=",
    "`quantization` and `kv_cache_dtype` apply to every layer, with the checkpoint's scales": """
        quantization_config= kv_cache_dtype_skip_layers=... quantization_param_path=""",
    "The config and the weights come from `model`. To change the config, set `hf_overrides`": """
        hf_config_path= model_weights=""",
    "rayllm needs the model's Hugging Face tokenizer. To use another, set `tokenizer`": """
        skip_tokenizer_init tokenizer_mode=auto|hf|slow|mistral""",
    "Chat templates come from the model or `chat_template`, and get each message as a string": """
        trust_request_chat_template chat_template_content_format=auto|string response_role=assistant""",
    "Logprobs are the model's own, before any sampling setting": "logprobs_mode=raw_logprobs",
    "Each request asks for this itself, with `return_token_ids` or `stream_options`": """
        return_tokens_as_token_ids enable_force_include_usage""",
    "Replies hold nothing of the model's inner state, and no watermark": """
        enable_return_routed_experts return_sampling_mask aux_output_config= enable_trace_replay watermark_config=""",
    "Structured output follows the schema as written, and reasoning is in <think> tags": """
        guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties reasoning_config=""",
    "There are no plugins, and no tools that the server runs": """
        tool_parser_plugin= reasoning_parser_plugin= io_processor_plugin= logits_processors=...
        logits_processor_pattern= worker_cls=auto worker_extension_cls= scheduler_cls= model_class_overrides=
        additional_config= override_neuron_config= middleware= tool_server=""",
    "No admin route does this. To free idle GPUs, set `min_replicas: 0` in `autoscaling_config`": """
        enable_sleep_mode weight_transfer_config= profiler_config= checkpoint_prepare_on_startup
        enable_tokenizer_info_endpoint""",
    "There is no TLS, gRPC or Unix socket. Put a proxy or an Ingress in front": """
        ssl_keyfile= ssl_certfile= ssl_ca_certs= ssl_cert_reqs=0 grpc grpc_port= uds=""",
    "`allowed_origins` is the one CORS setting": 'allowed_methods=["*"] allowed_headers=["*"]',
}

SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "asc": "api_server_count",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpb": "data_parallel_backend",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "cc": "compilation_config",
    "ac": "attention_config",
    "sc": "speculative_config",
    "O": "optimization_level",
    "h": "help",
    "i": "input_file",
    "o": "output_file",
}


@dataclass(frozen=True, slots=True)
class Flag:
    arity: Arity
    reason: str
    refused: bool
    accepted: tuple[str, ...]  # the values with which it is not refused after all


def _flag(values: str | None, reason: str, refused: bool) -> Flag:
    arity: Arity = "switch" if values is None else "values" if values == "..." else "value"
    return Flag(arity, f"{reason}.", refused, tuple(values.split("|")) if values and arity == "value" else ())


FLAGS = {
    name: _flag(values if takes_values else None, reason, table is REFUSED)
    for table in (HARMLESS, REFUSED)
    for reason, entries in table.items()
    for name, takes_values, values in (entry.partition("=") for entry in entries.split())
}
