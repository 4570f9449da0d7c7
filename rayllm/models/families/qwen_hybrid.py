"""Qwen3-Next, and Qwen3.5 and 3.6: gated delta layers, with a layer of gated attention after every few."""

from dataclasses import replace

from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.models.architecture import Architecture, Stacked, WeightNames
from rayllm.models.drafters.layouts import with_mtp
from rayllm.models.families import llama, multimodal
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.parts.attention import Attention
from rayllm.models.parts.mlp import DenseMlp, MoE
from rayllm.models.parts.recurrent import GatedDelta

_DELTA = "model.layers.{}.linear_attn."
_MLP = "model.layers.{}.mlp."
_MTP_NAMES = {
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "state_norm": "mtp.pre_fc_norm_hidden",
    "fuse": "mtp.fc",
    "norm": "mtp.norm",
}
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def read_next(config: HFConfig) -> Architecture:
    config = config.with_defaults(num_key_value_heads=2, num_experts=512, intermediate_size=5632)
    model = _read(config, _names(["qkvz"], ["ba"]), by_group=True)
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        config.malformed("mlp_only_layers", "a list of layers' numbers")
    if not config.count("num_experts", least=0):
        return _with_mtp(model)
    moe = _read_moe(config.with_defaults(num_experts_per_tok=10), config.flag("norm_topk_prob", True))
    mlps = tuple(mlp if layer in dense or (layer + 1) % step else moe for layer, mlp in enumerate(model.mlps))
    return _with_mtp(replace(model, mlps=mlps))


def read_35(config: HFConfig) -> Architecture:
    names = _names(["qkv", "qkv", "qkv", "z"], ["b", "a"])
    return _with_mtp(_read(config.with_defaults(num_key_value_heads=4), names))


def read_35_moe(config: HFConfig) -> Architecture:
    config = config.with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    config.require("mlp_only_layers", [])
    model = read_35(config.with_overrides({"intermediate_size": 1}))  # no layer has a dense MLP
    return _with_mtp(replace(model, mlps=(_read_moe(config, renormalize=True),) * model.num_layers))


read_35_multimodal = multimodal.text_model(read_35)
read_35_moe_multimodal = multimodal.text_model(read_35_moe)


def _read(config: HFConfig, names: WeightNames, by_group: bool = False) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    config.require("attn_output_gate", True)
    for key in "hidden_act", "output_gate_type":  # of the convolution, and of the delta layers' gate
        if config.activation(key, "silu") != "silu":
            config.require(key, "silu")
    model = llama.read(config, partial_rotary=True)
    attention = model.mixers[0]
    assert isinstance(attention, Attention)
    groups, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if values % groups:
        config.malformed("linear_num_key_heads", f"a divisor of the {values} value heads")
    sizes = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
    heads = RecurrentHeads("delta", groups, values, *sizes, config.count("linear_conv_kernel_dim", least=2))
    period = config.count("full_attention_interval", 4)
    types = config.strings("layer_types") or [
        "linear_attention" if (layer + 1) % period else "full_attention" for layer in range(model.num_layers)
    ]
    if len(types) != model.num_layers or "full_attention" not in types:
        config.malformed("layer_types", f"a list of {model.num_layers} names, with a `full_attention` among them")
    options: dict[str, Attention | GatedDelta] = {
        "full_attention": replace(attention, gated=True),
        "linear_attention": GatedDelta(heads, by_group),
    }
    mixers = tuple(config.choose("layer type", name, options) for name in types)
    return replace(model, names=names, mixers=mixers, norm_offset=1.0)


def _with_mtp(model: Architecture) -> Architecture:
    """Qwen3-Next's config does not say that it has one, so only the tensors can tell that it has none."""
    attention = next(mixer for mixer in model.mixers if isinstance(mixer, Attention))
    return with_mtp(model, (attention, model.mlps[-1]), "mtp.layers.", _MTP_NAMES)


def _read_moe(config: HFConfig, renormalize: bool) -> MoE:
    moe = llama.read_moe(config, "num_experts", config.count("moe_intermediate_size", 512), renormalize)
    return replace(moe, shared=DenseMlp(config.count("shared_expert_intermediate_size", 512), "silu"), shared_gate=True)


def _names(wide: list[str], narrow: list[str]) -> WeightNames:
    names = llama.names(
        **llama.QK_NORMS,
        recurrent_in=tuple(f"{_DELTA}in_proj_{each}" for each in wide),
        recurrent_steps=tuple(f"{_DELTA}in_proj_{each}" for each in narrow),
        recurrent_norm=(_DELTA + "norm",),
        recurrent_out=(_DELTA + "out_proj",),
        conv=(_DELTA + "conv1d",),
        log_rates=(_DELTA + "A_log",),
        dt_bias=(_DELTA + "dt_bias",),
        router=(_MLP + "gate",),
        expert_in=(_MLP + "experts.{}.gate_proj", _MLP + "experts.{}.up_proj"),
        expert_out=(_MLP + "experts.{}.down_proj",),
        shared_in=(_MLP + "shared_expert.gate_proj", _MLP + "shared_expert.up_proj"),
        shared_out=(_MLP + "shared_expert.down_proj",),
        shared_gate=(_MLP + "shared_expert_gate",),
    )
    stacked = {"expert_in": Stacked(_MLP + "experts.gate_up_proj"), "expert_out": Stacked(_MLP + "experts.down_proj")}
    # A text model that transformers took from a multimodal checkpoint is saved under that checkpoint's names.
    return multimodal.text_names(replace(names, stacked=stacked, unused=("mtp.",)))
