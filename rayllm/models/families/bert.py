"""BERT, RoBERTa and XLM-R: encoders, with a LayerNorm after each half of a layer."""

from dataclasses import replace

from rayllm.models.architecture import Architecture, EncoderSpec, WeightNames
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.parts.attention import Attention
from rayllm.models.parts.mlp import DenseMlp

_LAYER = "encoder.layer.{}."
_MODULES = {
    "embedding": ("embeddings.word_embeddings",),
    "positions": ("embeddings.position_embeddings",),
    "token_types": ("embeddings.token_type_embeddings",),
    "norm": ("embeddings.LayerNorm",),
    "qkv": tuple(f"{_LAYER}attention.self.{each}" for each in ("query", "key", "value")),
    "attention_out": (_LAYER + "attention.output.dense",),
    "mixer_out_norm": (_LAYER + "attention.output.LayerNorm",),
    "mlp_in": (_LAYER + "intermediate.dense",),
    "mlp_out": (_LAYER + "output.dense",),
    "mlp_out_norm": (_LAYER + "output.LayerNorm",),
    "head": ("lm_head",),
}
_BERT_SCORE = {"pooler": ("pooler.dense",), "classifier": ("classifier",)}
_ROBERTA_SCORE = {"pooler": ("classifier.dense",), "classifier": ("classifier.out_proj",)}


def read(config: HFConfig, scores: bool) -> Architecture:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden_size % heads:
        config.malformed("num_attention_heads", f"a divisor of `hidden_size`, {hidden_size}")
    is_bert, layers, size = config.get("model_type") == "bert", config.count("num_hidden_layers"), hidden_size // heads
    first_position = 0 if is_bert else config.count("pad_token_id", 1, least=0) + 1
    positions = config.count("max_position_embeddings", 512, least=first_position + 2)
    modules = _MODULES | ({} if not scores else _BERT_SCORE if is_bert else _ROBERTA_SCORE)
    names = WeightNames(modules, ("roberta.", "bert."), ("position_ids", "token_type_ids"), ("cls.",))
    mlp = DenseMlp(config.count("intermediate_size"), config.activation("hidden_act", "gelu"), gated=False)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        max_positions=positions - first_position,
        hidden_size=hidden_size,
        mixers=(Attention(heads, heads, size, size**-0.5),) * layers,
        mlps=(mlp,) * layers,
        norm_eps=config.number("layer_norm_eps", 1e-12),
        tied=True,
        dtype=config.dtype(),
        names=replace(names, unneeded=(r"pooler\.",)),
        biased=frozenset(modules.keys() - {"embedding", "positions", "token_types", "head"}),
        layer_norm=True,
        encoder=EncoderSpec(positions, first_position, config.count("type_vocab_size", 2)),
    )
