"""From `speculative_config` to the architecture of whatever drafts. A bad pairing is refused before any download."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from rayllm.checkpoint import draft_folder, read_json, tokenizer_folder
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture, WeightNames
from rayllm.models.drafters.layouts import Eagle3, TwoInputs
from rayllm.models.families import llama
from rayllm.models.families.hf_config import HFConfig
from rayllm.models.families.shapes import built_in_shape
from rayllm.models.layout import Layout
from rayllm.models.quant.schemes import read_quantization
from rayllm.protocol.cache import CacheSpec, StateSpec, page_bytes

_EAGLE_3_NAMES = llama.names(fuse=("fc",), state_norm=("model.layers.0.hidden_norm",), id_offsets=("d2t",)).modules


class _Eagle3Names(WeightNames):
    """EAGLE's own code and SpecForge call the one layer `midlayer`, and the Speculators library `layers.0`."""

    def bare(self, name: str) -> str:
        return re.sub(r"^midlayer\.", "layers.0.", super().bare(name))


def with_drafter(config: ModelConfig, model: Architecture, read: Callable[[ModelConfig], Architecture]) -> Architecture:
    """`read` gives the architecture of an ordinary checkpoint."""
    speculation, draft = config.speculative_config, config.draft
    if draft:
        values = HFConfig(draft.model, built_in_shape(draft) or read_json(draft_folder(draft) / "config.json"))
        is_head = "eagle" in str(values.get("architectures")).lower() or values.get("draft_vocab_size")
        if is_head or (speculation and speculation.method == "eagle3"):
            drafter = _read_eagle_3(draft, values, model)
        else:
            _check_tokens(config, draft)
            drafter = read(draft)
    elif speculation and speculation.method == "mtp" and speculation.max_tokens:
        if model.mtp is None:
            _refuse(
                f"`method` is mtp, but {config.model!r} has no MTP layers that rayllm can run. It runs those of "
                "DeepSeek V3 and V3.2, GLM-5, Qwen3-Next, Qwen3.5 and MiMo. Choose ngram or a draft model"
            )
        drafter = replace(model.mtp, quantization=model.quantization)
    else:
        return model
    _check_layers(config, model := replace(model, drafter=drafter), drafter)
    return model


def _read_eagle_3(draft: ModelConfig, config: HFConfig, model: Architecture) -> Architecture:
    from_speculators = bool(config.section("transformer_layer_config"))
    layer = config.child("transformer_layer_config") if from_speculators else config
    options = config.with_defaults(**config.section("eagle_config"))
    if model.load:
        _refuse("an EAGLE-3 head needs the model's inner states, which the transformers back end does not give")
    if config.get("draft_vocab_size") is None and "eagle3" not in str(config.get("architectures")).lower():
        _refuse(f"{draft.model!r} is not an EAGLE-3 head. EAGLE 1 and 2 are not supported")
    layer.require("num_hidden_layers", 1)
    options.require("use_aux_hidden_state", True)
    options.require("norm_before_fc", False)
    head, count = llama.read(layer), model.num_layers
    taps = options.get("eagle_aux_hidden_state_layer_ids") or [2, count // 2, count - 3]
    if not (isinstance(taps, list) and all(type(each) is int and 0 <= each < count for each in taps)):
        _refuse(f"the head reads the layers {taps}, but the model has {count}")
    trained_on = config.count("target_hidden_size", head.hidden_size)
    if (trained_on, head.vocab_size) != (model.hidden_size, model.vocab_size):
        _refuse(
            f"{draft.model!r} was trained for a model with a hidden size of {trained_on} and {head.vocab_size} tokens, "
            f"but this one has {model.hidden_size} and {model.vocab_size}"
        )
    sizes = model.hidden_size, model.vocab_size, config.count("draft_vocab_size", model.vocab_size)
    return replace(
        head,
        mixers=(TwoInputs(head.mixers[0]),),
        max_positions=model.max_positions,  # its config has the length of its training samples
        tied=False,
        names=_Eagle3Names(_EAGLE_3_NAMES, ("model.",), llama.NAMES.ignored, unneeded=("t2d$", "d2t$", "embed_tokens")),
        quantization=read_quantization(config, draft.quantization),
        draft_head=Eagle3(tuple(sorted(taps)), *sizes, options.flag("norm_before_residual", from_speculators)),
    )


def _check_tokens(config: ModelConfig, draft: ModelConfig) -> None:
    """With another vocabulary, no draft would ever be accepted."""
    if built_in_shape(config) or built_in_shape(draft):
        return
    paths = [folder / "tokenizer.json" for folder in (tokenizer_folder(config), draft_folder(draft))]
    if all(path.is_file() for path in paths):
        ours, theirs = (HFConfig(str(path), read_json(path)).section("model").get("vocab") for path in paths)
        if ours != theirs:
            _refuse(f"{draft.model!r} has another vocabulary than {config.model!r}. Choose one of the same family")


def _check_layers(config: ModelConfig, model: Architecture, drafter: Architecture) -> None:
    whole = Layout(drafter, drafter.shards(1)[0])
    if any(isinstance(spec, StateSpec) for spec in whole.cache_specs()):
        _refuse("a draft model cannot have recurrent layers. Choose another, or mtp or ngram as the `method`")
    if config.tensor_parallel_size > whole.num_heads:
        _refuse(f"the draft model's {whole.num_heads} attention heads are fewer than `tensor_parallel_size`")
    for shard in model.shards(config.tensor_parallel_size):
        specs = Layout(model, shard).cache_specs()
        latent = (spec for spec in specs if isinstance(spec, CacheSpec) and spec.latent)
        if any(spec.page_bytes(1) != page_bytes(specs, 1) for spec in latent):
            _refuse(
                "latent attention cannot share a KV cache with layers that keep more of each token. Choose mtp or "
                "ngram as the `method`, or raise `tensor_parallel_size`"
            )


def _refuse(problem: str) -> NoReturn:
    raise ConfigError(f"In `speculative_config`, {problem}.")
