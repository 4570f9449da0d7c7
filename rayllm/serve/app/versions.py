"""Which deployments an update restarts.

Serve gives every deployment one version, a hash of the application's `args`, so editing one model would reload them
all. Here each gets a hash of what it is made from.
"""

import hashlib
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path

from ray import serve

from rayllm.config import ModelConfig
from rayllm.serve import ray_compat

_NOT_A_REPLICAS = (
    *("num_replicas", "autoscaling_config", "max_surge_percent", "served_model_aliases"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("generation_config", "override_generation_config", "seed"),
    *("request_timeout_s", "recovery_timeout_s", "max_image_bytes", "prefill_config"),
)


def restarted_by(deployment: serve.Deployment, *parts: object) -> serve.Deployment:
    """Its replicas are then replaced only when `parts`, its resources or rayllm's own code change."""
    ray_compat.set_version(deployment, _digest((_code(), parts)))
    return deployment


def one_replica(model: ModelConfig) -> ModelConfig:
    """Without the settings that a running replica has no use for, so that changing them restarts none."""
    return without(model, _NOT_A_REPLICAS)


def without(model: ModelConfig, settings: tuple[str, ...]) -> ModelConfig:
    default = ModelConfig(model.model)
    return replace(model, **{name: getattr(default, name) for name in settings})


def stamped(model: ModelConfig) -> ModelConfig:
    """A folder has no commit, so its files' sizes and dates stand for one."""
    tokenizer_stamp = _stamp(model.tokenizer) if model.tokenizer else None
    return replace(
        model,
        revision=_stamp(model.model) or model.revision,
        tokenizer_revision=tokenizer_stamp or model.tokenizer_revision,
    )


def _stamp(source: str) -> str | None:
    folder = Path(source)
    if not folder.is_dir():
        return None
    stats = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
    return _digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


@cache
def _code() -> str:
    return _digest([path.read_bytes() for path in sorted(Path(str(files("rayllm"))).rglob("*.py"))])


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]
