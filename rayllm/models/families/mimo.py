"""Xiaomi's MiMo, which is Qwen2, and MiMo-V2-Flash."""

from dataclasses import replace

from rayllm.models.architecture import Architecture
from rayllm.models.drafters.layouts import with_mtp
from rayllm.models.families import deepseek, llama, qwen
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.parts.attention import Attention
from rayllm.models.parts.mlp import DenseMlp, MoE

_LAYER = "model.layers.{}."
_MTP_NAMES = {
    "embedding_norm": "token_layernorm",
    "state_norm": "hidden_layernorm",
    "fuse": "input_proj",
    "norm": "final_layernorm",
}
_V2_NAMES = llama.names(
    sinks=(_LAYER + "self_attn.attention_sink_bias",),
    router=(_LAYER + "mlp.gate",),
    router_correction=(_LAYER + "mlp.gate.e_score_correction_bias",),
    **llama.expert_names(_LAYER + "mlp.experts."),
)
_V2_DEFAULTS = {
    "head_dim": 192,
    "v_head_dim": 128,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "attention_value_scale": 0.707,
    "partial_rotary_factor": 0.334,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
}


def read(config: HFConfig) -> Architecture:
    config.require("attention_bias", True)
    model = qwen.read_2(config)
    model = replace(model, names=replace(model.names, unused=("mtp_layers.",)))
    outer = {key: f"model.mtp_layers.0.{name}" for key, name in _MTP_NAMES.items()}
    with_head = with_mtp(model, (model.mixers[0], model.mlps[0]), "model.mtp_layers.", outer, state_first=True)
    return with_head if config.count("num_nextn_predict_layers", 0, least=0) else model


def read_v2(config: HFConfig) -> Architecture:
    """The published config and the one that transformers saves name most settings differently. Both are read."""
    config = config.with_defaults(**_V2_DEFAULTS, rms_norm_eps=config.number("layernorm_epsilon", 1e-5))
    config.require("n_shared_experts", 0)
    model = llama.read(config.with_overrides({"rope_parameters": {}, "mlp_bias": False}), partial_rotary=True)
    layers, full, sliding = range(model.num_layers), _read_attention(config, ""), _read_attention(config, "swa_")
    mixers = [sliding if layer and (layer + 1) % 6 else full for layer in layers]
    mixers = config.by_layer("hybrid_layer_pattern", {0: full, 1: sliding}, mixers)
    mixers = config.by_layer("layer_types", {"full_attention": full, "sliding_attention": sliding}, mixers)

    expert = DenseMlp(config.count("moe_intermediate_size", 2048), config.activation("hidden_act", "silu"))
    scale = config.number("routed_scaling_factor", 1)
    routing = deepseek.read_routing(
        config.with_defaults(n_group=1, topk_group=1).with_overrides({"routed_scaling_factor": scale})
    )
    dense, moe = model.mlps[0], MoE(expert, config.count("n_routed_experts"), routing, float32_logits=True)
    mlps = config.by_layer("moe_layer_freq", {0: dense, 1: moe}, [moe if layer else dense for layer in layers])
    mlps = config.by_layer("mlp_layer_types", {"dense": dense, "sparse": moe}, mlps)
    names = replace(_V2_NAMES, unused=("mtp.",))
    return replace(model, names=names, mixers=tuple(mixers), mlps=tuple(mlps), biased=model.biased & {"qkv"})


def _read_attention(config: HFConfig, prefix: str) -> Attention:
    """The published keys for the layers with a window begin with `swa_`."""
    slides = bool(prefix)
    if slides:
        config = config.with_defaults(swa_num_key_value_heads=2 * config.count("num_key_value_heads"))
    keys = "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"
    own = config.with_overrides({key: config.count(prefix + key, config.get(key)) for key in keys})
    rope = {"rope_theta": config.number(prefix + "rope_theta", 1e4 if slides else 5e6)}
    rope |= config.child("rope_parameters").section("sliding_attention" if slides else "full_attention")
    config.require("rope_scaling", None)
    mixer, *_ = llama.read_attention(own.with_overrides({"rope_parameters": rope}), None, partial_rotary=True)
    if own.count("v_head_dim") > mixer.head_size:
        config.unsupported(f"a `{prefix}v_head_dim` above its `{prefix}head_dim`", "values no larger than keys")
    window = config.count("sliding_window", 129)
    if config.get("sliding_window_size") is not None:
        window = config.count("sliding_window_size") + 1  # it counts only the tokens before the query
    return replace(
        mixer,
        window=window if slides else None,
        sinks=config.flag(f"add_{'swa' if slides else 'full'}_attention_sink_bias", slides),
        value_size=own.count("v_head_dim"),
        value_scale=config.number("attention_value_scale", 1),
    )
