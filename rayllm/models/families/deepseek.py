"""DeepSeek V3 and R1, and Kimi K2: latent attention, and shared and routed experts after a few dense layers.

DeepSeek V3.2 and GLM-5 add sparse attention to that.
"""

import math
import re
from dataclasses import replace

from rayllm.kernels.moe import Routing
from rayllm.models.architecture import Architecture, Stacked, WeightNames
from rayllm.models.drafters.layouts import with_mtp
from rayllm.models.families import llama, multimodal
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.families.rope import read_rotary
from rayllm.models.parts.latent_attention import Indexer, LatentAttention
from rayllm.models.parts.mlp import DenseMlp, MoE

_ATTENTION, _MLP = "model.layers.{}.self_attn.", "model.layers.{}.mlp."
_NAMES = llama.names(
    query_down=(_ATTENTION + "q_a_proj",),
    query_norm=(_ATTENTION + "q_a_layernorm",),
    query_up=(_ATTENTION + "q_b_proj",),
    kv_down=(_ATTENTION + "kv_a_proj_with_mqa",),
    kv_norm=(_ATTENTION + "kv_a_layernorm",),
    kv_up=(_ATTENTION + "kv_b_proj",),
    index_query=(_ATTENTION + "indexer.wq_b",),
    index_key=(_ATTENTION + "indexer.wk",),
    index_key_norm=(_ATTENTION + "indexer.k_norm",),
    index_weights=(_ATTENTION + "indexer.weights_proj",),
    router=(_MLP + "gate",),
    router_correction=(_MLP + "gate.e_score_correction_bias",),
    expert_in=(_MLP + "experts.{}.gate_proj", _MLP + "experts.{}.up_proj"),
    expert_out=(_MLP + "experts.{}.down_proj",),
    shared_in=(_MLP + "shared_experts.gate_proj", _MLP + "shared_experts.up_proj"),
    shared_out=(_MLP + "shared_experts.down_proj",),
)
_STACKED = {"expert_in": Stacked(_MLP + "experts.gate_up_proj"), "expert_out": Stacked(_MLP + "experts.down_proj")}
_MTP_NAMES = {"embedding_norm": "enorm", "state_norm": "hnorm", "fuse": "eh_proj", "norm": "shared_head.norm"}
_BIASED = ("query_down", "kv_down", "attention_out")
_SPARSE_LAYER_TYPES = ("deepseek_sparse_attention", "indexed_attention")  # transformers has renamed it


class _Names(WeightNames):
    """transformers saves Kimi K2.5's layers as `blocks`, which is the published name only in its vision tower."""

    def bare(self, name: str) -> str:
        return re.sub(r"^blocks\.", "layers.", super().bare(name))


def read_v3(config: HFConfig) -> Architecture:
    config = config.with_defaults(max_position_embeddings=4096, q_lora_rank=1536)
    attention = _read_attention(config, config.flag("rope_interleave", True))
    return _read(config, (attention,) * config.count("num_hidden_layers"))


read_kimi_k25 = multimodal.text_model(read_v3)


def read_v32(config: HFConfig) -> Architecture:
    config = config.with_defaults(max_position_embeddings=163840)
    return _read_sparse(config, ["full"] * config.count("num_hidden_layers"), interleaved=False)


def read_glm_5(config: HFConfig) -> Architecture:
    """From GLM-5.2 on, most layers take the selection of an earlier one."""
    config = config.with_defaults(max_position_embeddings=202752, rms_norm_eps=1e-5)
    period, offset = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
    kinds = config.strings("indexer_types")
    if not kinds and isinstance(pattern := config.get("index_topk_pattern"), str):
        kinds = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    layers = range(config.count("num_hidden_layers"))
    periodic = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in layers]
    kinds = kinds or config.strings("index_topk_pattern") or periodic
    if len(kinds) != len(layers) or kinds[0] != "full":
        config.malformed("indexer_types", f"a list of {len(layers)} names, of which the first is 'full'")
    return _read_sparse(config, kinds, interleaved=True)


def read_routing(config: HFConfig) -> Routing:
    """Sigmoid scores, a correction for choosing, and groups."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    experts, top_k = config.count("n_routed_experts"), config.count("num_experts_per_tok")
    groups, top_groups = config.count("n_group"), config.count("topk_group")
    if experts % groups or experts < 2 * groups:
        config.malformed("n_group", f"a number that divides the {experts} experts into groups of two or more")
    if top_groups > groups:
        config.malformed("topk_group", f"at most the {groups} groups that there are")
    if top_k > (eligible := top_groups * experts // groups):
        config.malformed("num_experts_per_tok", f"at most the {eligible} experts that a token can choose from")
    scale = config.number("routed_scaling_factor", 2.5)
    return Routing(top_k, config.flag("norm_topk_prob", True), "sigmoid", groups, top_groups, scale)


def _read_sparse(config: HFConfig, kinds: list[str], interleaved: bool) -> Architecture:
    config.require("rope_interleave", True)
    config.require("indexer_rope_interleave", interleaved)
    for kind in config.strings("layer_types"):
        config.choose("layer type", kind, dict.fromkeys(_SPARSE_LAYER_TYPES))
    attention = replace(_read_attention(config, interleaved=True), query_rank=config.count("q_lora_rank"))
    size = config.count("index_head_dim", least=attention.rope)
    indexer = Indexer(config.count("index_n_heads"), size, config.count("index_topk"), interleaved)
    options = {kind: replace(attention, indexer=replace(indexer, shared=kind != "full")) for kind in ("full", "shared")}
    return _read(config, tuple(config.choose("indexer type", kind, options) for kind in kinds))


def _read_attention(config: HFConfig, interleaved: bool) -> LatentAttention:
    nope, rope = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    if rope % 2:
        config.malformed("qk_rope_head_dim", "even")
    return LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=None if config.get("q_lora_rank") is None else config.count("q_lora_rank"),
        rank=config.count("kv_lora_rank"),
        nope=nope,
        value=config.count("v_head_dim"),
        scale=(nope + rope) ** -0.5 * _sharpening(config) ** 2,
        rotary=read_rotary(config, rope),
        interleaved=interleaved,
    )


def _sharpening(config: HFConfig) -> float:
    """YaRN's gain for all of a query and a key. The rotary table's own gain reaches only their rotated values."""
    rope = config.child("rope_scaling" if config.section("rope_scaling") else "rope_parameters")
    if rope.get("rope_type", rope.get("type", "default")) == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))


def _read(config: HFConfig, mixers: tuple[LatentAttention, ...]) -> Architecture:
    config.require("mlp_bias", False)
    config.require("moe_layer_freq", 1)
    config.require("num_key_value_heads", mixers[0].heads)
    model = llama.read(config.with_overrides({"head_dim": mixers[0].rope}))
    options = {"dense": model.mlps[0], "sparse": _read_moe(config)}
    dense = config.count("first_k_dense_replace", 3, least=0)
    kinds = config.strings("mlp_layer_types") or ["dense" if i < dense else "sparse" for i in range(len(mixers))]
    if len(kinds) != len(mixers):
        config.malformed("mlp_layer_types", f"a list of {len(mixers)} names")
    model = replace(
        model,
        mixers=mixers,
        mlps=tuple(config.choose("MLP type", kind, options) for kind in kinds),
        names=_read_names(config, mixers),
        biased=frozenset(["index_key_norm", *(_BIASED if config.flag("attention_bias", False) else ())]),
        overflows_float16=True,
    )
    layer = f"model.layers.{len(mixers)}."
    outer = {key: layer + name for key, name in _MTP_NAMES.items()}
    with_head = with_mtp(model, (mixers[0], options["sparse"]), "model.layers.", outer, number=len(mixers))
    return with_head if _count_mtp_layers(config) else model


def _count_mtp_layers(config: HFConfig) -> int:
    return config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 1, least=0), least=0)


def _read_moe(config: HFConfig) -> MoE:
    size, activation = config.count("moe_intermediate_size"), config.activation("hidden_act", "silu")
    shared = DenseMlp(size * config.count("n_shared_experts", 1, least=0), activation)
    count, routing = config.count("n_routed_experts"), read_routing(config)
    return MoE(DenseMlp(size, activation), count, routing, float32_logits=True, shared=shared if shared.size else None)


def _read_names(config: HFConfig, mixers: tuple[LatentAttention, ...]) -> WeightNames:
    """The layers for multi-token prediction follow the last one. They are no part of the model itself."""
    unused = tuple(f"layers.{len(mixers) + layer}." for layer in range(_count_mtp_layers(config)))
    direct = {} if mixers[0].query_rank else {"query_up": (_ATTENTION + "q_proj",)}
    return _Names({**_NAMES.modules, **direct}, _NAMES.prefixes, _NAMES.ignored, unused, stacked=_STACKED)
