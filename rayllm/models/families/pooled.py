"""A checkpoint that embeds or scores: an encoder, or a decoder without its head."""

from collections.abc import Callable
from dataclasses import replace

from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.families import bert
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.layout import Layout
from rayllm.pooling import ENCODERS, Pooling
from rayllm.protocol.cache import StateSpec


def read(config: HFConfig, pooling: Pooling, decoder: Callable[[HFConfig], Architecture] | None) -> Architecture:
    """`decoder` reads the family of its `model_type`, if rayllm has code for that."""
    scores = pooling.task == "score"
    if config.get("model_type") in ENCODERS:
        return replace(bert.read(config, scores), pooling=pooling)
    if decoder is None:
        raise ConfigError(
            f"The model {config.model!r} embeds or scores, but its `model_type` is {config.get('model_type')!r}. Only "
            "BERT, RoBERTa, XLM-R and the decoders that rayllm runs natively can do that."
        )
    config.require("is_causal", True)
    model = decoder(config)
    layout = Layout(model, model.shards(1)[0])
    if pooling.mode != "last" and any(isinstance(spec, StateSpec) for spec in layout.cache_specs()):
        raise ConfigError(f"The model {config.model!r} has recurrent layers, so it can pool only by its last token.")
    modules = {**model.names.modules, **({"classifier": ("score",)} if scores else {})}
    return replace(model, names=replace(model.names, modules=modules), tied=True, mtp=None, pooling=pooling)


def as_trained(model: Architecture) -> Architecture:
    """With the context that its sentence-transformers files give, if they give one."""
    if model.pooling and model.pooling.max_len and (model.encoder or "positions" not in model.names.modules):
        return replace(model, max_positions=min(model.max_positions, model.pooling.max_len))
    return model
