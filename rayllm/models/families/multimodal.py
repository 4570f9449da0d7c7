"""The text model of a multimodal checkpoint. `vision.py` says whether a tower is loaded beside it."""

from collections.abc import Callable
from dataclasses import replace

from rayllm.models.architecture import Architecture, WeightNames
from rayllm.models.families.hf_config import HFConfig

Reader = Callable[[HFConfig], Architecture]

# As transformers 4 saved a text model inside another, as version 5 does, and as each saved the head.
_PREFIXES = ("language_model.model.", "model.language_model.", "model.text_model.", "language_model.", "model.")
_TOWERS = (
    "audio_tower.",
    "connector.",
    "embed_audio.",
    "embed_vision.",
    "image_newline",
    "mm_projector.",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_model.",
    "vision_tower.",
    "visual.",
)


def text_model(read: Reader) -> Reader:
    """From the reader of a text model's config, one for a checkpoint that holds that model."""

    def read_multimodal(config: HFConfig) -> Architecture:
        model = read(text_config(config))
        mtp = model.mtp and replace(model.mtp, names=text_names(model.mtp.names))
        return replace(model, names=text_names(model.names), mtp=mtp)

    return read_multimodal


def text_config(config: HFConfig) -> HFConfig:
    """The text model's settings. Those of the whole checkpoint win, as they do in transformers."""
    if not config.section("text_config"):
        config.malformed("text_config", "an object with the text model's settings")
    outer = {"dtype": config.dtype(), "tie_word_embeddings": config.get("tie_word_embeddings")}
    return config.child("text_config").with_overrides({key: value for key, value in outer.items() if value is not None})


def text_names(names: WeightNames) -> WeightNames:
    prefixes = sorted(dict.fromkeys((*_PREFIXES, *names.prefixes)), key=len, reverse=True)
    return replace(names, prefixes=tuple(prefixes), unused=(*names.unused, *_TOWERS))
