"""What a keeper's memory holds, and for whom. It is deposited with the memory, as one more descriptor."""

import hashlib
import os
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rayllm.checkpoint import metadata_folder, read_json
from rayllm.config import LIVE_SETTINGS, ModelConfig
from rayllm.kernels.base import Kernels
from rayllm.models.architecture import Architecture
from rayllm.models.families.shapes import built_in_shape
from rayllm.models.layout import rank_layouts
from rayllm.protocol.cache import KVPool
from rayllm.protocol.codec import MessageDecoder, encode

# The first three as a start steps down.
_MAY_CHANGE = {"enforce_eager", "disable_custom_all_reduce", "disable_vendor_kernels", *LIVE_SETTINGS}


@dataclass(frozen=True, slots=True)
class Settled:
    """What a load worked out from the checkpoint and from the free memory, neither of which an attach looks at."""

    dtype: str
    real_tokens: int
    pool: KVPool
    max_model_len: int
    notices: tuple[str, ...]


class Value(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Outlined(NamedTuple):
    """A `Read`."""

    matrices: list[Any]  # each one's types and shapes, and its format
    values: tuple[Value | None, ...]


class Placed(NamedTuple):
    """A tensor in the weights' arena."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Manifest:
    kv_id: str
    settled: Settled
    reads: tuple[Outlined, ...]
    tensors: tuple[Placed, ...]
    segments: tuple[list[int], ...]  # of each arena. Their descriptors follow the manifest's, in this order

    def write(self, identity: bytes) -> int:
        descriptor = os.memfd_create("rayllm-manifest")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(identity + encode(self))
        return descriptor

    @staticmethod
    def read(descriptor: int, identity: bytes) -> "Manifest | None":
        """None if it was written under another identity, and so perhaps in another form."""
        data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        if not data.startswith(identity):
            return None
        return next(MessageDecoder[Manifest](Manifest).feed(data[len(identity) :]))


def identify(config: ModelConfig, rank: int, device: torch.device) -> bytes:
    """A hash of all that decides a rank's bytes: its settings, checkpoint, shard, device and code.

    The checkpoint is its name, its revision and its config.json. Weight files that change in a folder go unnoticed,
    as they must under open streams.
    """
    settings = [(each.name, getattr(config, each.name)) for each in fields(config) if each.name not in _MAY_CHANGE]
    shape = built_in_shape(config) or read_json(metadata_folder(config) / "config.json")
    where = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
    return hashlib.sha256(repr((settings, shape, rank, where, torch.__version__, _code_version())).encode()).digest()


def kv_format(config: ModelConfig, model: Architecture, kernels: Kernels, dtype: str) -> str:
    """A hash of all that decides what each rank's blocks hold for some tokens, and which requests it can serve."""
    draft = config.draft and config.draft.checkpoint
    weights = config.checkpoint, config.load_format, config.quantization, dtype, config.mm_processor_kwargs, draft
    code = type(kernels).__name__, str(kernels.cache_dtype), model.load and config.max_model_len, _code_version()
    features = config.enable_lora and config.max_lora_rank, model.vision is not None
    layouts = [layout.cache_specs() for layout in rank_layouts(model, config.tensor_parallel_size)]
    return hashlib.sha256(repr((weights, code, layouts, features)).encode()).hexdigest()[:32]


@cache
def _code_version() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(str(files("rayllm"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
