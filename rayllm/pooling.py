"""Whether a checkpoint embeds or scores texts, and how, from its own files and those of sentence-transformers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from rayllm.checkpoint import metadata_folder, read_json, with_hf_overrides
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError

Mode = Literal["cls", "last", "mean", "max", "mean_sqrt_len"]

ENCODERS = ("bert", "roberta", "xlm-roberta")
_MODES: dict[str, Mode] = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("last", "lasttoken"), "last"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    "mean_sqrt_len_tokens": "mean_sqrt_len",
}


@dataclass(frozen=True, slots=True)
class Pooling:
    task: Literal["embed", "score"]
    mode: Mode
    activation: bool  # an embedding is scaled to a length of 1, and a score passes through a sigmoid
    size: int  # of an embedding
    token_types: bool  # the model tells the two texts of a pair apart by their type
    max_len: int | None = None  # that the model was trained on
    lower_case: bool = False
    prompt: str = ""  # goes before each text
    dimensions: tuple[int, ...] = ()  # if any, the only ones to which it may be shortened


def read_pooling(config: ModelConfig, values: Mapping[str, Any] | None = None) -> Pooling | None:
    """None for a model that generates. With `values`, which stand for config.json, no other file is read."""
    folder = metadata_folder(config) if values is None else None
    values = with_hf_overrides(config, read_json(folder / "config.json") if folder else values or {})
    names = values.get("architectures")
    name, is_encoder = str(names[0]) if isinstance(names, list) and names else "", values.get("model_type") in ENCODERS
    scores, described = name.endswith("ForSequenceClassification"), bool(folder and (folder / "modules.json").is_file())
    is_bare = name.endswith("Model") and not name.endswith("LMHeadModel")
    if config.runner == "generate" and (is_encoder or scores or is_bare):
        _refuse(config, f"is a {name or 'BERT'}, which cannot generate. Leave out `runner`")
    if config.runner == "generate" or not (config.runner == "pooling" or is_encoder or scores or is_bare or described):
        return None
    own = _optional(folder, "config_sentence_transformers.json")
    pooling = Pooling("embed", "cls" if is_encoder else "last", True, _hidden_size(values), is_encoder)
    if scores:
        pooling = replace(pooling, task="score", activation=_has_sigmoid(config, values, own))
    elif folder and described:
        pooling = _read_modules(config, folder, pooling)
    limits = _optional(folder, "sentence_bert_config.json")
    return _overridden(
        config,
        replace(
            pooling,
            max_len=length if type(length := limits.get("max_seq_length")) is int and length > 1 else None,
            lower_case=limits.get("do_lower_case") is True,
            prompt=str((own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""),
            dimensions=tuple(values.get("matryoshka_dimensions") or ()),
        ),
    )


def _hidden_size(values: Mapping[str, Any]) -> int:
    sizes = (each.get(key) for each in (values, values.get("text_config") or {}) for key in ("hidden_size", "n_embd"))
    return next((size for size in sizes if isinstance(size, int)), 1)


def _read_modules(config: ModelConfig, folder: Path, pooling: Pooling) -> Pooling:
    try:
        listed = json.loads((folder / "modules.json").read_text(encoding="utf-8-sig"))
        paths = {str(each["type"]).rpartition(".")[2]: folder / each["path"] for each in listed}
    except (OSError, ValueError, KeyError, TypeError) as error:
        _refuse(config, f"has a modules.json that cannot be read ({error!r}). Download the model again")
    if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        _refuse(config, f"has a {others[0]} module in its modules.json, which rayllm does not run")
    if "Pooling" not in paths:
        _refuse(config, "has no Pooling module in its modules.json")
    options = read_json(paths["Pooling"] / "config.json")
    older = [key.removeprefix("pooling_mode_") for key, on in options.items() if key.startswith("pooling_mode_") and on]
    modes = [mode] if isinstance(mode := options.get("pooling_mode") or older or ["mean"], str) else mode
    if len(modes) > 1 or modes[0] not in _MODES:
        _refuse(config, f"pools by {' and '.join(map(str, modes))}. rayllm has one of {', '.join(_MODES)}")
    if options.get("include_prompt") is False and _MODES[modes[0]] != "last":
        _refuse(config, "leaves its prompt out of the pooling (`include_prompt`), which rayllm does not")
    return replace(pooling, mode=_MODES[modes[0]], activation="Normalize" in paths)


def _has_sigmoid(config: ModelConfig, values: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    if (labels := len(values.get("id2label") or "01")) != 1:
        _refuse(config, f"has {labels} labels, and a reranker has one")
    older = (values.get("sentence_transformers") or {}).get("activation_fn")
    name = own.get("activation_fn") or older or values.get("sbert_ce_default_activation_function") or "Sigmoid"
    if (kind := str(name).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        _refuse(config, f"passes its scores through {name}, and rayllm has only Sigmoid and Identity")
    return kind == "Sigmoid"


def _overridden(config: ModelConfig, pooling: Pooling) -> Pooling:
    for key, value in json.loads(config.pooler_config or "{}").items():
        if key in ("pooling_type", "seq_pooling_type") and str(value).lower() in _MODES:
            pooling = replace(pooling, mode=_MODES[str(value).lower()])
        elif key in ("normalize", "use_activation", "activation", "softmax") and isinstance(value, bool):
            pooling = replace(pooling, activation=value)
        elif value is not None:
            raise ConfigError(
                f"`pooler_config` has `{key}: {json.dumps(value)}`. It can set `pooling_type` to CLS, LAST, MEAN or "
                "MAX, and `normalize` or `use_activation` to true or false."
            )
    return pooling


def _optional(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).is_file() else {}


def _refuse(config: ModelConfig, problem: str) -> NoReturn:
    raise ConfigError(f"The model {config.model!r} {problem}.")
