"""A LoRA adapter's folder, as PEFT saves it. Reading it needs no torch."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rayllm.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rayllm.errors import ConfigError

# Options that only chose what to train, or how. The tensors show the result.
_OF_TRAINING = {
    *("auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode"),
    *("layers_pattern", "layers_to_transform", "lora_dropout", "peft_version", "revision", "runtime_config"),
    *("target_modules", "task_type", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# The other ways to initialize, such as PiSSA and LoftQ, change the base model's weights too.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True, slots=True)
class LoraModule:
    down: str  # the tensors' names: A and B
    up: str
    rank: int
    shape: tuple[int, int]  # [out, in]
    scale: float


def adapter_key(path: str, folder: Path) -> str:
    """A hash of its files, which tells one version from another, and of the `path` by which they are found."""
    digest = hashlib.sha256(os.fsencode(path))
    for name in ADAPTER_CONFIG, ADAPTER_WEIGHTS:
        try:
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            remedy = "Save the adapter with PEFT's `save_pretrained`, as safetensors."
            raise ConfigError(f"Cannot read {folder / name}: {error.strerror}. {remedy}") from None
    return digest.hexdigest()[:32]


def read_modules(folder: Path) -> dict[str, LoraModule]:
    """By the names of the modules that it adapts. Raises ConfigError for what rayllm would compute wrongly."""
    options = read_json(folder / ADAPTER_CONFIG)
    for name, value in options.items():
        if name not in _OF_TRAINING | _HONOURED and value not in _ALLOWED.get(name, (None, False, {}, [])):
            raise ConfigError(
                f"The adapter in {folder} has `{name}: {json.dumps(value)[:80]}`, which rayllm does not support. "
                "Merge it into its base model with PEFT's `merge_and_unload`, and serve that."
            )
    halves: dict[str, dict[str, tuple[str, list[int]]]] = {}
    for name, shape in _shapes(folder / ADAPTER_WEIGHTS).items():
        if not (match := _TENSOR.fullmatch(name)) or len(shape) != 2:
            raise ConfigError(f"The adapter in {folder} has {name}, which is not a linear layer's lora_A or lora_B.")
        halves.setdefault(match[1], {})[match[2]] = name, shape
    if not halves:
        raise ConfigError(f"The adapter in {folder} has no tensors.")
    return {module: _module(folder, options, module, pair) for module, pair in halves.items()}


def _module(
    folder: Path, options: Mapping[str, Any], module: str, pair: dict[str, tuple[str, list[int]]]
) -> LoraModule:
    try:
        (down, (rank, inputs)), (up, (outputs, up_rank)) = pair["A"], pair["B"]
        if not 0 < rank == up_rank == _for_module(options.get("rank_pattern"), module, options.get("r", 8)):
            raise ValueError(f"its ranks are {rank} and {up_rank}")
        alpha = float(_for_module(options.get("alpha_pattern"), module, options.get("lora_alpha", 8)))
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"The tensors of {module} in {folder} do not agree with its {ADAPTER_CONFIG}"
        raise ConfigError(f"{problem} ({type(error).__name__}: {error}). Save the adapter again.") from None
    return LoraModule(
        down, up, rank, (outputs, inputs), alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
    )


def _for_module(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """A pattern matches the end of a name, from a dot on."""
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. The file may be cut short. Copy it again.") from None
