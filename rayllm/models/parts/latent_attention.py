"""Latent attention (DeepSeek's MLA), which caches one small row for each token in place of every head's key and value.

Ranks divide the heads. Each makes the latents, and keeps all of them, as it does an indexer's keys.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from rayllm.models.parts.attention import Rotary
from rayllm.models.parts.base import PartSpec, WeightSpec
from rayllm.parallel.shard import Dim, Shard, replicated
from rayllm.protocol.cache import CacheSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rayllm.kernels.interface import AttentionMetadata
    from rayllm.kernels.latent import Selection
    from rayllm.layers.block import Mixer, MixerForward
    from rayllm.layers.rotary import RotaryTables
    from rayllm.models.loader.parts import PartLoader

    Select = Callable[[Tensor, Tensor, AttentionMetadata], Selection]  # from the input and the queries' latent

_EPS = 1e-6  # of the norms inside attention, whatever the config gives the others
_selections: WeakKeyDictionary[AttentionMetadata, Selection] = WeakKeyDictionary()  # the latest, while its step lasts


@dataclass(frozen=True, slots=True)
class Indexer:
    """DeepSeek's sparse attention: a token attends only to the `top_k` tokens that these small heads score highest."""

    heads: int
    head_size: int
    top_k: int
    interleaved: bool
    shared: bool = False  # the layer has no indexer of its own, and takes the last one's selection

    def declare(self, hidden: Dim, query_rank: Dim) -> list[WeightSpec]:
        heads, key = replicated(self.heads), replicated(self.head_size)
        weights = [
            WeightSpec("index_query", [heads.times(self.head_size)], [query_rank], linear=True),
            WeightSpec("index_key", [key], [hidden], linear=True),
            WeightSpec("index_key_norm", [key]),
            WeightSpec("index_weights", [heads], [hidden], linear=True, quantized=False),
        ]
        return [] if self.shared else weights

    def load(self, loader: PartLoader) -> Callable[[Tensor, Tensor], Select]:
        from rayllm.kernels.latent import IndexHeads

        if self.shared:
            return lambda rotary, cache: lambda x, query_latent, metadata: _selections[metadata]
        query, key, weights = (loader.linear(f"index_{name}") for name in ("query", "key", "weights"))
        heads, kernels = IndexHeads(self.heads, self.head_size, self.top_k, self.interleaved), loader.kernels
        norm = kernels.norm(*loader.tensor("index_key_norm"), _EPS, centred=True)

        def bind(rotary: Tensor, cache: Tensor) -> Select:
            index = kernels.indexer(heads, rotary, cache)

            def select(x: Tensor, query_latent: Tensor, metadata: AttentionMetadata) -> Selection:
                keys = norm(key(x), x.new_zeros((len(x), self.head_size)))
                selection = _selections[metadata] = index(query(query_latent), keys, weights(x), metadata)
                return selection

            return select

        return bind


@dataclass(frozen=True, slots=True)
class LatentAttention:
    heads: int
    query_rank: int | None  # None if queries are made straight from the input
    rank: int  # of keys and values
    nope: int  # the values of a query that have no position; those that `rotary` turns follow
    value: int
    scale: float
    rotary: Rotary
    interleaved: bool
    indexer: Indexer | None = None

    @property
    def rope(self) -> int:
        return 2 * len(self.rotary.frequencies)

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        heads, rank, row = shard.split(self.heads), replicated(self.rank), self.rank + self.rope
        source = replicated(self.query_rank) if self.query_rank else hidden
        weights = [
            WeightSpec("query_up", [heads.times(self.nope + self.rope)], [source], linear=True),
            WeightSpec("kv_down", [replicated(row)], [hidden], linear=True),
            WeightSpec("kv_norm", [rank]),
            # Absorbing multiplies by its transpose too, so it is held dequantized.
            WeightSpec("kv_up", [heads.times(self.nope + self.value)], [rank], linear=True, quantized=False),
            WeightSpec("attention_out", [hidden], [heads.times(self.value)], linear=True),
        ]
        if self.query_rank:
            weights += [WeightSpec("query_down", [source], [hidden], linear=True), WeightSpec("query_norm", [source])]
        width = source.size + row + len(heads.local) * (self.nope + row + 3 * self.value)
        pair_flops = 2 * len(heads.local) * (self.nope + self.rope + self.value)
        if indexer := self.indexer:
            weights += indexer.declare(hidden, source)
            # All pages have one size, so a layer that shares a selection has room for an indexer's key too.
            row, width = row + indexer.head_size, width + indexer.heads * indexer.head_size + 4 * indexer.top_k
            pair_flops = 0 if indexer.shared else 2 * indexer.heads * indexer.head_size
        return PartSpec(
            weights,
            self.heads,
            width,
            CacheSpec(1, row, latent=True),
            pair_flops,
            follows=bool(indexer and indexer.shared),
        )

    def load(self, loader: PartLoader) -> Mixer:
        from rayllm.kernels.latent import LatentHeads

        kernels, count, row = loader.kernels, len(loader.layout.shard.split(self.heads).local), self.rank + self.rope
        heads = LatentHeads(count, self.rank, self.nope, self.rope, self.value, self.scale, self.interleaved)
        query_down = _compress(loader, "query") if self.query_rank else None
        query_up, kv_down, out = loader.linear("query_up"), _compress(loader, "kv"), loader.linear("attention_out")
        up = kernels.dense(loader.copies("kv_up")[0][0]).view(count, -1, self.rank)
        indexer = self.indexer.load(loader) if self.indexer else None
        pitch = row + (self.indexer.head_size if self.indexer else 0)

        def bind(pages: Tensor, tables: RotaryTables) -> MixerForward:
            rotary = tables(self.rotary.frequencies, self.rotary.gain)
            cache = pages.view(kernels.cache_dtype).view(-1, pitch)
            attend = kernels.latent_attention(heads, up, rotary, cache[:, :row])
            select = indexer(rotary, cache[:, row:]) if indexer else None

            def forward(x: Tensor, metadata: AttentionMetadata) -> Tensor:
                source = query_down(x) if query_down else x
                selection = select(x, source, metadata) if select else None
                return out(attend(query_up(source), kv_down(x), metadata, selection))

            return forward

        return bind


def _compress(loader: PartLoader, key: str) -> Callable[[Tensor], Tensor]:
    """A projection whose first values, the latent, are normed."""
    down, norm = loader.linear(f"{key}_down"), loader.kernels.slice_norm(loader.tensor(f"{key}_norm")[0][None], _EPS)

    def compress(x: Tensor) -> Tensor:
        norm(latent := down(x))
        return latent

    return compress
