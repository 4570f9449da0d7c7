"""Causal attention over the paged KV cache, with grouped queries, and the options that families add to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayllm.kernels.temperature import Temperature
from rayllm.models.parts.base import PartSpec, WeightSpec
from rayllm.parallel.shard import Dim, Shard, replicated
from rayllm.protocol.cache import CacheSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rayllm.kernels.interface import AttentionMetadata
    from rayllm.layers.block import Mixer, MixerForward
    from rayllm.layers.rotary import RotaryTables
    from rayllm.models.loader.parts import PartLoader

    Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position, for each pair that turns; they fill a head from its start
    gain: float = 1.0  # on the pairs of queries and of keys
    max_positions: int = 0  # that its scaling provides for, if it says
    interleaved: bool = False  # a pair is two neighbours, and not one value from each half


@dataclass(frozen=True, slots=True)
class Attention:
    """It has QK norms if its family names `query_norm` and `key_norm`."""

    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None  # None if positions are learned, or this layer has none
    window: int | None = None  # a token sees this many positions, its own included
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it
    temperature: Temperature | None = None
    gated: bool = False  # each query is followed by a gate of its size, whose sigmoid multiplies the head's output
    plain_qk_norm: bool = False  # an RMSNorm without weights on each query and key
    plain_value_norm: bool = False  # the same on each value
    keys_as_values: bool = False  # one projection gives both, and is named `qk`
    sinks: bool = False  # a score for each head joins its softmax; the weight is named `sinks`
    value_size: int | None = None  # if less than `head_size`, to which the cache pads it
    value_scale: float = 1.0

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        query_heads, kv_heads = shard.split_heads(self.query_heads, self.kv_heads)
        query, kv = query_heads.times(self.head_size), kv_heads.times(self.head_size)
        output, value = (heads.times(self.value_size or self.head_size) for heads in (query_heads, kv_heads))
        sections = [query.times(1 + self.gated), kv, *([] if self.keys_as_values else [value])]
        weights = [
            WeightSpec(self._projection, sections, [hidden], linear=True),
            WeightSpec("attention_out", [hidden], [output], linear=True),
            *(WeightSpec(key, [replicated(self.head_size)], optional=True) for key in ("query_norm", "key_norm")),
            *[WeightSpec("sinks", [query_heads], suffix="")] * self.sinks,
        ]
        width = 2 * ((1 + self.gated) * len(query.local) + 2 * len(kv.local))
        cache = CacheSpec(len(kv_heads.local), self.head_size, self.window)
        return PartSpec(weights, self.query_heads, width, cache, pair_flops=4 * len(query.local))

    def load(self, loader: PartLoader) -> Mixer:
        import torch

        from rayllm.kernels.interface import Heads

        query_heads, kv_heads = loader.layout.shard.split_heads(self.query_heads, self.kv_heads)
        query, kv, size, kernels = len(query_heads.local), len(kv_heads.local), self.head_size, loader.kernels
        interleaved = self.rotary is not None and self.rotary.interleaved
        heads = Heads(query, kv, size, self.scale, self.window, self.chunked, interleaved, self.temperature)
        project, out = self._load_projections(loader, query, kv)
        norm, scales = self._load_norm(loader, query, kv), loader.kv_scales(self._projection, kv_heads)
        sinks = loader.tensor("sinks")[0] if self.sinks else None

        def bind(pages: Tensor, tables: RotaryTables) -> MixerForward:
            table = tables(self.rotary.frequencies, self.rotary.gain) if self.rotary else None
            attend = kernels.attention(heads, table, pages, scales, sinks)

            def forward(x: Tensor, metadata: AttentionMetadata) -> Tensor:
                qkv = project(x)
                if not self.gated:
                    return out(attend(norm(qkv), metadata))
                queries, gates = qkv[:, : 2 * query * size].unflatten(1, (query, 2, size)).unbind(2)
                qkv = torch.cat([queries, qkv[:, 2 * query * size :].unflatten(1, (2 * kv, size))], dim=1).flatten(1)
                return out(attend(norm(qkv), metadata).mul_(gates.sigmoid().flatten(1)))

            return forward

        return bind

    @property
    def _projection(self) -> str:
        return "qk" if self.keys_as_values else "qkv"

    def _load_projections(self, loader: PartLoader, query: int, kv: int) -> tuple[Projection, Projection]:
        """To and from the heads as the kernel has them, where a value is separate from its key, and as large."""
        import torch

        project, out = loader.linear(self._projection), loader.linear("attention_out")
        size, value_size = self.head_size, self.value_size or self.head_size

        def copy_keys(x: Tensor) -> Tensor:
            qk = project(x)
            return torch.cat([qk, qk[:, -kv * size :]], dim=1)

        def pad_values(x: Tensor) -> Tensor:
            qkv = project(x)
            values = qkv[:, -kv * value_size :].unflatten(1, (kv, value_size)) * self.value_scale
            values = torch.nn.functional.pad(values, (0, size - value_size))
            return torch.cat([qkv[:, : -kv * value_size], values.flatten(1)], dim=1)

        if self.keys_as_values:
            return copy_keys, out
        if value_size == size and self.value_scale == 1:
            return project, out
        return pad_values, lambda x: out(x.unflatten(1, (query, size))[..., :value_size].contiguous().flatten(1))

    def _load_norm(self, loader: PartLoader, query: int, kv: int) -> Callable[[Tensor], Tensor]:
        """One kernel takes all the heads that have a norm."""
        import torch

        model, plain = loader.layout.architecture, torch.ones(self.head_size)
        if self.plain_qk_norm:
            gains = [plain] * (query + kv)
        elif "query_norm" in loader.weights:
            query_gain, key_gain = (
                loader.tensor(key)[0].cpu() + model.norm_offset for key in ("query_norm", "key_norm")
            )
            gains = [query_gain] * query + [key_gain] * kv
        else:
            return lambda qkv: qkv
        norm = loader.kernels.slice_norm(torch.stack(gains + [plain] * (kv * self.plain_value_norm)), model.norm_eps)

        def normed(qkv: Tensor) -> Tensor:
            norm(qkv)
            return qkv

        return normed
