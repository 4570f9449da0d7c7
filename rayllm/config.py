"""The settings of a model and of a service."""

import hashlib
from dataclasses import dataclass, field, replace

from rayllm.errors import ConfigError
from rayllm.replica_config import Autoscaling as Autoscaling
from rayllm.replica_config import PrefillConfig, as_autoscaling, as_prefill
from rayllm.setting_parser import about, parse_settings
from rayllm.setting_values import (
    as_adapters,
    as_choice,
    as_context,
    as_count,
    as_counts,
    as_generation_overrides,
    as_image_limit,
    as_json_object,
    as_labels,
    as_metric_name,
    as_positive,
    as_spares,
    as_switch,
    as_text,
    as_texts,
    as_variables,
)
from rayllm.speculative_config import SpeculativeConfig
from rayllm.vllm_flags.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from rayllm.vllm_flags.translation import instead

# A running replica takes a change to these without reloading.
LIVE_SETTINGS = (
    *("max_queued_requests", "max_queued_tokens", "max_step_time_s"),
    *("step_timeout_s", "progress_timeout_s", "max_restarts"),
)


def count_flag(flag: str, text: str, minimum: int = 1) -> int:
    """For a flag that is no setting, but is written as their counts are."""
    try:
        return as_count(minimum)(text)
    except ValueError as expected:
        raise ConfigError(f"{flag} must be {expected}, such as 500 or 32k, but is {text!r}.") from None


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """How to run one model. None means that rayllm chooses from the model and the machine."""

    model: str = field(metadata=about(as_text, "A Hugging Face model name, a folder, or an s3:// or gs:// URL."))
    served_model_name: str | None = field(
        default=None, metadata=about(as_text, "The name that clients use. Default: as `model`.")
    )
    revision: str | None = field(default=None, metadata=about(as_text, "A branch, tag or commit on the hub."))
    chat_template: str | None = field(
        default=None, metadata=about(as_text, "A Jinja chat template, or a file that holds one.")
    )
    device: str = field(
        default="auto", metadata=about(as_choice("auto", "cpu", "cuda", gpu="cuda"), "auto, cpu or cuda.")
    )
    dtype: str = field(
        default="auto",
        metadata=about(
            as_choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
            "The type of the weights: auto, bfloat16, float16 or float32.",
        ),
    )
    quantization: str | None = field(
        default=None,
        metadata=about(
            as_choice(
                *("fp8", "int8", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"),
                awq_marlin="awq",
                gptq_marlin="gptq",
                modelopt_fp4="modelopt",
                modelopt_mixed="modelopt",
            ),
            "fp8 or int8, to quantize the weights as they load. A quantized checkpoint needs no setting.",
        ),
    )
    model_impl: str = field(
        default="auto",
        metadata=about(
            as_choice("auto", "native", "transformers", vllm="native"),
            "native, transformers, or auto: rayllm's own code for the model if there is any, else transformers'.",
        ),
    )
    kernels: str = field(
        default="auto",
        metadata=about(
            as_choice("auto", "cpu", "triton", "reference"), "auto, cpu, triton, or reference for plain torch."
        ),
    )
    kv_cache_dtype: str = field(
        default="auto",
        metadata=about(as_choice("auto", "fp8", fp8_e4m3="fp8"), "auto, or fp8 to hold twice the tokens on a GPU."),
    )
    load_format: str = field(
        default="auto",
        metadata=about(
            as_choice("auto", "dummy", safetensors="auto", runai_streamer="auto"),
            "auto, or dummy for random weights, to measure speed.",
        ),
    )
    enforce_eager: bool = field(default=False, metadata=about(as_switch, "Decode without CUDA graphs or CPU replay."))
    disable_custom_all_reduce: bool = field(
        default=False, metadata=about(as_switch, "Between GPUs, use NCCL alone and no symmetric memory.")
    )
    disable_vendor_kernels: bool = field(
        default=False, metadata=about(as_switch, "On a GPU, neither time nor use torch's FP8 matmul and attention.")
    )
    tensor_parallel_size: int = field(default=1, metadata=about(as_count(1), "Workers that share each layer."))
    num_replicas: int = field(default=1, metadata=about(as_count(1), "Copies of the model."))
    autoscaling_config: Autoscaling | None = field(
        default=None, metadata=about(as_autoscaling, 'In place of `num_replicas`, such as {"max_replicas": 4}.')
    )
    nnodes: int = field(default=1, metadata=about(as_count(1), "Nodes over which a replica's workers are spread."))
    label_selector: tuple[tuple[str, str], ...] = field(
        default=(), metadata=about(as_labels, "The Ray labels of the nodes that the model may use.")
    )
    max_surge_percent: int | None = field(
        default=None,
        metadata=about(as_count(0, 100), "Extra replicas during an update. Default: 100, or what the GPUs allow."),
    )
    max_model_len: int | None = field(
        default=None,
        metadata=about(
            as_context, "The longest prompt plus output. Default: auto, the most that model and cache allow."
        ),
    )
    max_num_seqs: int = field(default=256, metadata=about(as_count(1), "Sequences that may run at once."))
    max_num_batched_tokens: int | None = field(
        default=None, metadata=about(as_count(1), "Tokens in one step. Default: 8192 on a GPU, 256 on a CPU.")
    )
    gpu_memory_utilization: float = field(
        default=0.9, metadata=about(as_positive(1), "The share of each GPU's memory to use.")
    )
    kv_cache_memory_bytes: int | None = field(
        default=None, metadata=about(as_count(1), "Each worker's KV cache. Default: sized from free memory.")
    )
    enable_prefix_caching: bool = field(
        default=True, metadata=about(as_switch, "Reuse the KV cache of prompts that begin alike.")
    )
    swap_space: float = field(
        default=0.0,
        metadata=about(as_positive(or_zero=True), "GiB of host memory, per worker, for evicted KV blocks."),
    )
    max_step_time_s: float = field(
        default=0.2, metadata=about(as_positive(), "How long prefill may make a step that decoding requests wait for.")
    )
    max_queued_requests: int = field(
        default=1024, metadata=about(as_count(1), "Sequences that may wait in one replica. More get 429.")
    )
    max_queued_tokens: int = field(
        default=1 << 21, metadata=about(as_count(1), "Prompt tokens that may wait in one replica. More get 429.")
    )
    request_timeout_s: float | None = field(
        default=None, metadata=about(as_positive(), "The deadline of a request that states none. Default: none.")
    )
    standby_workers: int = field(
        default=0, metadata=about(as_spares, "Spare groups of workers, which are ready to take over at once.")
    )
    step_timeout_s: float = field(
        default=3.0,
        metadata=about(as_positive(), "The least time without progress after which a step counts as hung."),
    )
    progress_timeout_s: float = field(
        default=45.0,
        metadata=about(as_positive(), "How long a start may make no progress before it counts as a hang."),
    )
    max_restarts: int = field(
        default=3, metadata=about(as_count(0), "Restarts that may fail in a row before the replica is given up.")
    )
    recovery_timeout_s: float = field(
        default=900.0, metadata=about(as_positive(), "How long a request waits for a replica.")
    )
    served_model_aliases: tuple[str, ...] = field(
        default=(), metadata=about(as_texts, "More names by which clients may ask for the model.")
    )
    download_dir: str | None = field(
        default=None, metadata=about(as_text, "The folder for downloads from the hub. Default: the hub's cache.")
    )
    hf_overrides: str | None = field(
        default=None, metadata=about(as_json_object, "Changes to the model's config.json, as JSON.")
    )
    tokenizer: str | None = field(
        default=None, metadata=about(as_text, "A hub name or a folder to take the tokenizer from. Default: `model`.")
    )
    tokenizer_revision: str | None = field(default=None, metadata=about(as_text, "Its branch, tag or commit."))
    generation_config: str = field(
        default="auto",
        metadata=about(as_text, "Sampling defaults: auto for the model's, vllm for none, or a folder that has others."),
    )
    override_generation_config: str | None = field(
        default=None, metadata=about(as_generation_overrides, 'Changes to those, such as {"temperature": 0.6}.')
    )
    seed: int | None = field(
        default=None, metadata=about(as_count(0), "Makes the seeds of requests that have none the same in each run.")
    )
    default_chat_template_kwargs: str | None = field(
        default=None, metadata=about(as_json_object, "Variables for the chat template, unless a request sets them.")
    )
    tool_call_parser: str | None = field(
        default=None,
        metadata=about(
            as_choice(*TOOL_CALL_PARSERS, llama4_json="llama3_json"),
            "vLLM's name for a syntax of tool calls, such as hermes. Default: the one that the chat template uses.",
        ),
    )
    reasoning_parser: str | None = field(
        default=None,
        metadata=about(
            as_choice(*REASONING_PARSERS),
            "vLLM's name for a syntax of reasoning, such as qwen3. Default: the one that the chat template uses.",
        ),
    )
    speculative_config: SpeculativeConfig | None = field(
        default=None,
        metadata=about(
            SpeculativeConfig.parse,
            'Speculative decoding, such as {"model": "a smaller one"}. Default: n-gram lookup on a CPU, none on a GPU.',
        ),
    )
    enable_lora: bool = field(default=False, metadata=about(as_switch, "Let requests name a LoRA adapter."))
    lora_modules: tuple[tuple[str, str], ...] = field(
        default=(), metadata=about(as_adapters, "Adapters as `name=path`, where a path is a folder or a hub name.")
    )
    max_loras: int = field(default=8, metadata=about(as_count(1), "Different adapters in one step."))
    max_cpu_loras: int | None = field(
        default=None, metadata=about(as_count(1), "Adapters that stay in host memory. Default: twice `max_loras`.")
    )
    max_lora_rank: int = field(default=16, metadata=about(as_count(1, 512), "The largest rank of an adapter."))
    allowed_lora_path: str | None = field(
        default=None, metadata=about(as_text, "A folder from which clients may load adapters. Default: they may not.")
    )
    runner: str = field(
        default="auto",
        metadata=about(
            as_choice("auto", "generate", "pooling"), "generate, pooling, or auto: as the checkpoint shows."
        ),
    )
    pooler_config: str | None = field(
        default=None, metadata=about(as_json_object, 'Changes to the pooling, such as {"pooling_type": "MEAN"}.')
    )
    language_model_only: bool = field(default=False, metadata=about(as_switch, "Load no vision tower: text only."))
    limit_mm_per_prompt: int | None = field(
        default=None, metadata=about(as_image_limit, 'Images in one request, such as {"image": 4}. Default: 32.')
    )
    max_image_bytes: int = field(default=20 << 20, metadata=about(as_count(1), "The largest file of an image."))
    max_image_pixels: int = field(default=1 << 25, metadata=about(as_count(1), "The most pixels, before resizing."))
    allowed_media_domains: tuple[str, ...] = field(
        default=(), metadata=about(as_texts, "The hosts from which images may be fetched. Default: none.")
    )
    mm_processor_kwargs: str | None = field(
        default=None, metadata=about(as_json_object, "Settings for transformers' image processor, as JSON.")
    )
    pipeline_parallel_size: int = field(
        default=1,
        metadata=about(as_count(1), "Stages, each with some of the layers on `tensor_parallel_size` workers."),
    )
    pp_layer_partition: tuple[int, ...] = field(
        default=(), metadata=about(as_counts, "The layers of each stage, such as 19,11. Default: by their weights.")
    )
    enable_expert_parallel: bool = field(
        default=False, metadata=about(as_switch, "Give each rank whole experts, and not a slice of every one.")
    )
    prefill_config: PrefillConfig | None = field(
        default=None,
        metadata=about(
            as_prefill, 'Replicas of their own for long prompts, such as {"num_replicas": 2}. Default: none.'
        ),
    )

    def __post_init__(self) -> None:
        if (self.lora_modules or self.allowed_lora_path) and not self.enable_lora:
            raise ConfigError("`lora_modules` and `allowed_lora_path` need `enable_lora`. Set that too.")
        if self.autoscaling_config and self.num_replicas != 1:
            raise ConfigError("`num_replicas` and `autoscaling_config` both set the number of replicas. Remove one.")
        if self.prefill_config and not self.enable_prefix_caching:
            raise ConfigError("`prefill_config` needs `enable_prefix_caching`, by whose keys KV blocks are sent.")
        if self.pp_layer_partition and len(self.pp_layer_partition) != self.pipeline_parallel_size:
            raise ConfigError("`pp_layer_partition` needs one number for each stage of `pipeline_parallel_size`.")
        if self.pipeline_parallel_size > 1:
            self._check_pipeline()
        elif self.tensor_parallel_size % self.nnodes:
            raise ConfigError(
                f"`nnodes` is {self.nnodes}, but must divide `tensor_parallel_size`, {self.tensor_parallel_size}."
            )

    def _check_pipeline(self) -> None:
        if self.pipeline_parallel_size % self.nnodes:
            raise ConfigError(
                f"`nnodes` is {self.nnodes}, but must divide `pipeline_parallel_size`, {self.pipeline_parallel_size}, "
                "because a stage's ranks share a node."
            )
        conflicts = {
            "`speculative_config`": self.speculative_config and self.speculative_config.max_tokens,
            "`enable_lora`": self.enable_lora,
            "the settings for images": self.demands_images,
        }
        if conflict := next((name for name, is_set in conflicts.items() if is_set), None):
            raise ConfigError(f"`pipeline_parallel_size` above 1 cannot be used with {conflict}. Remove one of them.")

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def names(self) -> tuple[str, ...]:
        """All that it answers to. Replies, metrics and logs have the first."""
        return tuple(dict.fromkeys((self.name, *self.served_model_aliases)))

    @property
    def checkpoint(self) -> str:
        """Names the weights, their shapes and their tokenizer, once the revisions are pinned."""
        changes = self.hf_overrides, self.tokenizer, self.tokenizer_revision
        suffix = f"+{hashlib.sha256(ascii(changes).encode()).hexdigest()[:16]}" if any(changes) else ""
        return f"{self.model}@{self.revision}{suffix}"

    @property
    def draft(self) -> "ModelConfig | None":
        """The checkpoint that drafts tokens for this model, if that is another one."""
        speculation = self.speculative_config
        if not (speculation and speculation.model and speculation.max_tokens):
            return None
        return ModelConfig(
            speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization,
            load_format=self.load_format,
            tensor_parallel_size=self.tensor_parallel_size,
            download_dir=self.download_dir,
        )

    @property
    def max_images(self) -> int:
        if self.language_model_only or self.pipeline_parallel_size > 1:
            return 0
        return 32 if self.limit_mm_per_prompt is None else self.limit_mm_per_prompt

    @property
    def demands_images(self) -> bool:
        """Otherwise a vision tower that does not load leaves a text model."""
        return bool(self.limit_mm_per_prompt or self.allowed_media_domains or self.mm_processor_kwargs)

    @property
    def scaling(self) -> Autoscaling:
        """The range of its replicas, which without autoscaling is one number."""
        return self.autoscaling_config or Autoscaling(self.num_replicas, self.num_replicas)

    @property
    def world_size(self) -> int:
        """A replica's ranks. Those of a stage are consecutive."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nnodes

    def fewest_nodes(self, gpus_per_node: int) -> int:
        """That hold a replica with equal numbers of whole stages, or 1 if no number does."""
        stages = self.pipeline_parallel_size
        counts = (each for each in range(1, stages + 1) if not stages % each)
        return next((each for each in counts if self.world_size // each <= gpus_per_node), 1)

    @property
    def prefill(self) -> "ModelConfig | None":
        """The settings of its prefill replicas, if it has any."""
        if (own := self.prefill_config) is None:
            return None
        return replace(
            self,
            num_replicas=own.num_replicas,
            autoscaling_config=own.autoscaling_config,
            label_selector=own.label_selector or self.label_selector,
            max_num_batched_tokens=own.max_num_batched_tokens or self.max_num_batched_tokens,
            prefill_config=None,
        )

    @staticmethod
    def parse(settings: object) -> "ModelConfig":
        return parse_settings(ModelConfig, settings, "model setting", _advise)


def _models(value: object) -> tuple[ModelConfig, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("a list with at least one entry, such as `- model: HuggingFaceTB/SmolLM2-360M-Instruct`")
    models = tuple(map(ModelConfig.parse, value))
    names = [name for model in models for name in (*model.names, *(name for name, _ in model.lora_modules))]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"Two models are served as {name!r}. Give each its own `served_model_name`.")
    return models


@dataclass(frozen=True, slots=True)
class ServiceConfig:
    """The `args` of the Serve application."""

    models: tuple[ModelConfig, ...] = field(metadata=about(_models, "The models to serve."))
    num_ingress_replicas: int = field(default=1, metadata=about(as_count(1), "Processes that handle HTTP and text."))
    ingress_autoscaling_config: Autoscaling | None = field(
        default=None, metadata=about(as_autoscaling, "In place of `num_ingress_replicas`.")
    )
    ingress_label_selector: tuple[tuple[str, str], ...] = field(
        default=(), metadata=about(as_labels, "The Ray labels of the nodes for the ingress, supervisors and ledger.")
    )
    api_keys_file: str | None = field(
        default=None,
        metadata=about(
            as_text, "A file of API keys, one to a line, with any names and limits. See also RAYLLM_API_KEYS."
        ),
    )
    allowed_origins: tuple[str, ...] = field(
        default=(), metadata=about(as_texts, "Web origins that may call the API (CORS). Default: none.")
    )
    max_body_bytes: int = field(default=32 << 20, metadata=about(as_count(1), "The largest request body."))
    client_timeout_s: float = field(
        default=60.0,
        metadata=about(as_positive(), "How long a client may take to send a request, or leave a reply unread."),
    )
    shutdown_timeout_s: float = field(
        default=600.0, metadata=about(as_positive(), "How long a stopping replica may take to finish its streams.")
    )
    log_format: str = field(default="text", metadata=about(as_choice("text", "json"), "text or json."))
    enable_log_requests: bool = field(
        default=False, metadata=about(as_switch, "Log the start of each request's body, prompt included.")
    )
    metrics_prefix: str = field(
        default="rayllm:",
        metadata=about(as_metric_name, "Begins each metric's name. `vllm:` suits vLLM's dashboards."),
    )
    public_metrics: bool = field(default=False, metadata=about(as_switch, "Let /metrics be read without an API key."))
    max_request_records: int = field(
        default=20_000, metadata=about(as_count(1), "Ended requests that /v1/requests/ID remembers.")
    )
    response_store_bytes: int = field(
        default=256 << 20, metadata=about(as_count(0), "Memory for stored responses and their prompts. 0 stores none.")
    )
    response_ttl_s: float = field(
        default=3600.0, metadata=about(as_positive(), "How long a response stays stored after its end.")
    )
    env_vars: tuple[tuple[str, str], ...] = field(
        default=(),
        repr=False,
        metadata=about(as_variables, "Added to the environment of the application's processes."),
    )

    def __post_init__(self) -> None:
        if (scaling := self.ingress_autoscaling_config) and self.num_ingress_replicas != 1:
            raise ConfigError("`num_ingress_replicas` and `ingress_autoscaling_config` are both set. Remove one.")
        if scaling and not scaling.min_replicas:
            raise ConfigError("`ingress_autoscaling_config` needs a `min_replicas` of at least 1, to answer /health.")

    @staticmethod
    def parse(settings: object) -> "ServiceConfig":
        return parse_settings(ServiceConfig, settings, "setting", _advise)


def _advise(name: str) -> str | None:
    if name in ModelConfig.__dataclass_fields__:
        return "It belongs in an entry of `models`."
    if name in ServiceConfig.__dataclass_fields__:
        return "It belongs beside `models`, not in one of its entries."
    if name in ("host", "port"):
        return "It belongs in `http_options`, at the top of the file."
    return (advice := instead(name)) and f"It is one of vLLM's. {advice}"
