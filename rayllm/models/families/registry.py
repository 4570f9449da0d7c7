"""Which code runs a model. It needs no weights, and for a native family no torch, so start-up can refuse at once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rayllm.checkpoint import metadata_folder, read_json, with_hf_overrides
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.drafters.registry import with_drafter
from rayllm.models.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    llama4,
    mimo,
    mistral,
    nemotron_h,
    pooled,
    qwen,
    qwen_hybrid,
    vision_language,
)
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.families.shapes import built_in_shape
from rayllm.models.layout import Layout
from rayllm.models.quant.schemes import check_kv_cache_scheme, read_quantization
from rayllm.models.quant.side_files import with_side_file
from rayllm.models.stages import with_stages
from rayllm.pooling import read_pooling
from rayllm.vision import read_vision

# By the name in `architectures`. The `model_type` beside each is for configs that name no architecture.
FAMILIES: dict[str, tuple[str, Callable[[HFConfig], Architecture]]] = {
    "LlamaForCausalLM": ("llama", llama.read),
    "MistralForCausalLM": ("mistral", mistral.read),
    "MixtralForCausalLM": ("mixtral", mistral.read_mixtral),
    "Ministral3ForCausalLM": ("ministral3", mistral.read_ministral_3),
    "Mistral3ForConditionalGeneration": ("mistral3", mistral.read_3),
    "Llama4ForCausalLM": ("llama4_text", llama4.read),
    "Llama4ForConditionalGeneration": ("llama4", llama4.read_multimodal),
    "Qwen2ForCausalLM": ("qwen2", qwen.read_2),
    "Qwen3ForCausalLM": ("qwen3", qwen.read_3),
    "Qwen3MoeForCausalLM": ("qwen3_moe", qwen.read_3_moe),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", qwen.read_3_vl),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl_moe", qwen.read_3_vl_moe),
    "Gemma3ForCausalLM": ("gemma3_text", gemma.read),
    "Gemma3ForConditionalGeneration": ("gemma3", gemma.read_multimodal),
    "Gemma4ForCausalLM": ("gemma4_text", gemma4.read),
    "Gemma4ForConditionalGeneration": ("gemma4", gemma4.read_multimodal),
    "Gemma4UnifiedForCausalLM": ("gemma4_unified_text", gemma4.read_unified),
    "Gemma4UnifiedForConditionalGeneration": ("gemma4_unified", gemma4.read_unified_multimodal),
    "GptOssForCausalLM": ("gpt_oss", gpt_oss.read),
    "MiMoForCausalLM": ("mimo", mimo.read),
    "MiMoV2FlashForCausalLM": ("mimo_v2_flash", mimo.read_v2),
    "DeepseekV3ForCausalLM": ("deepseek_v3", deepseek.read_v3),
    "KimiK25ForConditionalGeneration": ("kimi_k25", deepseek.read_kimi_k25),
    "Kimi_K25ForConditionalGeneration": ("kimi_k25", deepseek.read_kimi_k25),  # as transformers saves it
    "DeepseekV32ForCausalLM": ("deepseek_v32", deepseek.read_v32),
    "GlmMoeDsaForCausalLM": ("glm_moe_dsa", deepseek.read_glm_5),
    "Qwen3NextForCausalLM": ("qwen3_next", qwen_hybrid.read_next),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", qwen_hybrid.read_35),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", qwen_hybrid.read_35_multimodal),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", qwen_hybrid.read_35_moe),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", qwen_hybrid.read_35_moe_multimodal),
    "NemotronHForCausalLM": ("nemotron_h", nemotron_h.read),
    "Qwen2VLForConditionalGeneration": ("qwen2_vl", vision_language.read_qwen_2),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", vision_language.read_qwen_2),
    "LlavaForConditionalGeneration": ("llava", vision_language.read),
    "LlavaNextForConditionalGeneration": ("llava_next", vision_language.read),
    "LlavaOnevisionForConditionalGeneration": ("llava_onevision", vision_language.read),
    "InternVLForConditionalGeneration": ("internvl", vision_language.read),
    "Idefics3ForConditionalGeneration": ("idefics3", vision_language.read),
    "SmolVLMForConditionalGeneration": ("smolvlm", vision_language.read),
    "GPT2LMHeadModel": ("gpt2", gpt2.read),
}


def read_architecture(config: ModelConfig, values: Mapping[str, Any] | None = None) -> Architecture:
    """Raises ConfigError if rayllm cannot run the model with these settings. `values` stands in for config.json."""
    values, folder = built_in_shape(config) if values is None else values, None
    if values is None:
        folder = metadata_folder(config)
        values = read_json(folder / "config.json")
    values = with_hf_overrides(config, values)
    if pooling := read_pooling(config, None if folder else values):
        decoder = dict(FAMILIES.values()).get(str(values.get("model_type")))
        architecture = pooled.read(HFConfig(config.model, values), pooling, decoder)
        architecture = architecture if config.max_model_len else pooled.as_trained(architecture)
    else:
        architecture = _read(HFConfig(config.model, values), config.model_impl)
        architecture = replace(architecture, vision=read_vision(config) if folder else None)
    _check_features(config, architecture)
    hf_config = HFConfig(config.model, with_side_file(config.model, folder, values) if folder else values)
    architecture = replace(architecture, quantization=read_quantization(hf_config, config.quantization))
    if config.kv_cache_dtype == "fp8":
        check_kv_cache_scheme(hf_config)
    if config.max_model_len is not None and config.max_model_len > architecture.max_positions:
        raise ConfigError(
            f"`max_model_len` is {config.max_model_len}, but {config.model!r} has only {architecture.max_positions} "
            f"positions. Set it to at most {architecture.max_positions}, or leave it out."
        )
    architecture = with_whole_experts(architecture) if config.enable_expert_parallel else architecture
    whole = Layout(architecture, architecture.shards(1)[0])
    most_ranks = min(whole.num_heads, architecture.vocab_size, *(mlp.max_ranks for mlp in whole.mlps))
    experts = (each.spec.copies for each in whole.weights() if each.spec.copies > 1)
    if architecture.whole_experts and config.tensor_parallel_size > (fewest := min(experts, default=math.inf)):
        raise ConfigError(
            f"With `enable_expert_parallel` each rank needs an expert, but {config.model!r} has {fewest} in a layer. "
            "Lower `tensor_parallel_size`, or leave that out."
        )
    if config.tensor_parallel_size > most_ranks:
        raise ConfigError(
            f"`tensor_parallel_size` is {config.tensor_parallel_size}, but {config.model!r} has "
            f"{whole.num_heads} attention heads, and each rank needs one. Set it to at most {most_ranks}, "
            "and use `num_replicas` for more devices."
        )
    return with_drafter(config, with_stages(config, architecture), read_architecture)


def with_whole_experts(model: Architecture) -> Architecture:
    return model if model.load else replace(model, whole_experts=True, mtp=model.mtp and with_whole_experts(model.mtp))


def _check_features(config: ModelConfig, model: Architecture) -> None:
    if config.enable_lora and model.load:
        raise ConfigError(
            f"`enable_lora` is set, but {config.model!r} runs on the transformers back end, which has no LoRA."
        )
    if model.pooling and config.model_impl == "transformers":
        raise ConfigError(
            f"The model {config.model!r} embeds or scores, which it does natively. Leave out `model_impl`."
        )
    if model.pooling and config.prefill_config:
        raise ConfigError(f"The model {config.model!r} decodes nothing, so remove `prefill_config`.")
    if model.pooling and config.speculative_config and config.speculative_config.max_tokens:
        raise ConfigError(f"The model {config.model!r} generates nothing, so remove `speculative_config`.")


def _read(hf_config: HFConfig, model_impl: str) -> Architecture:
    name = _architecture_name(hf_config)
    is_native = isinstance(name, str) and name in FAMILIES
    if model_impl == "native" or (model_impl == "auto" and is_native):
        _, read = hf_config.choose("architecture", name, FAMILIES)
        return read(hf_config)

    from rayllm.models.transformers_backend import architecture, build

    try:
        return architecture.read(hf_config)
    except build.Unsupported as reason:
        advice = "Choose a model that docs/models.md lists."
        raise ConfigError(
            f"The model {hf_config.model!r} uses the architecture {name!r}, which the transformers back end cannot "
            f"run: {reason}. {'Leave `model_impl` out, to run it natively.' if is_native else advice}"
        ) from reason


def _architecture_name(hf_config: HFConfig) -> object:
    names = hf_config.get("architectures")
    if isinstance(names, list) and names:
        return names[0]
    model_type = hf_config.get("model_type")
    if not isinstance(model_type, str):
        hf_config.malformed("architectures", 'a list such as ["LlamaForCausalLM"]')
    return next((name for name, (known, _) in FAMILIES.items() if known == model_type), model_type)
