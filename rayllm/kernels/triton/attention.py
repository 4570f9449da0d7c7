"""One layer's attention: its share of the KV cache, and the launches of a step.

Grids depend only on shapes and on the batch's two host-side bounds, and nothing is read back from the device. What
varies from step to step is kept out of Triton's specialisation, so each kernel compiles once.
"""

import math

import torch
from torch import Tensor

from rayllm.kernels.interface import AttentionMetadata, Heads
from rayllm.kernels.temperature import Temperature
from rayllm.kernels.triton.decode import decode, plan_splits
from rayllm.kernels.triton.merge import PROGRAMS_PER_PARTIAL, merge
from rayllm.kernels.triton.prefill import ITEM_FIELDS, prefill
from rayllm.kernels.triton.splits import plan_partials
from rayllm.kernels.triton.store import rotate_and_store
from rayllm.kernels.triton.tiles import FP8, Gpu, choose_tiles, options, padded
from rayllm.protocol.cache import BLOCK_SIZE


class TritonAttention:
    def __init__(
        self,
        heads: Heads,
        rotary: Tensor | None,
        pages: Tensor,
        gpu: Gpu,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """As `Kernels.attention`, except that `pages` have the cache's type."""
        # A page holds each KV head's keys, then each one's values, so one head's keys or values are contiguous.
        self.cache = pages.view(len(pages), 2, heads.kv, BLOCK_SIZE, heads.size)
        self._scales = None
        if pages.dtype == FP8:  # a tensor even if all are 1, so that all layers share their compiled kernels
            self._scales = pages.new_ones((2, heads.kv), dtype=torch.float32)
            if scales is not None:
                self._scales.copy_(scales)
        self.sinks = None if sinks is None else sinks.to(pages.device, torch.float32) * math.log2(math.e)
        self._heads = heads
        self._group = heads.query // heads.kv
        self._padded = padded(heads.size)
        self._rotary = None if rotary is None else rotary.contiguous()
        self._multiprocessors = gpu.multiprocessors
        self._prefill_tile, self._decode_tile = choose_tiles(gpu, heads.size, pages.dtype)
        self._shape = {
            "GROUP": self._group,
            "KV": heads.kv,
            "SIZE": heads.size,
            "PADDED": self._padded,
            "WINDOW": heads.window,
            "CHUNKED": heads.chunked,
        }
        self._constants = self._shape | {"SCALE": heads.scale * math.log2(math.e), "BLOCK": BLOCK_SIZE}
        self._constants["STRIDE"] = self.cache.stride(0)
        # Stand in for the scratch memory of a kernel that a step does not launch or does not split.
        self._no_partials = (pages.new_empty(1, dtype=torch.float32),) * 2
        self._no_items = pages.new_empty(1, dtype=torch.int32)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata) -> Tensor:
        """Padding is a token whose slot is -1, or a sequence with no tokens or no context. Its result is undefined."""
        out = qkv.new_empty((qkv.shape[0], self._heads.query * self._heads.size))
        self.store(qkv, batch)
        self.attend(out, qkv, batch)
        return out

    def store(self, qkv: Tensor, batch: AttentionMetadata) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache."""
        heads = self._heads
        per_program = 2048 // self._padded  # 16 bytes of each half for each of 128 threads
        pairs = (heads.size if self._rotary is None else self._rotary.shape[1]) // 2
        rotate_and_store[qkv.shape[0], -(-(heads.query + 2 * heads.kv) // per_program)](
            qkv, self.cache, self._scales, self._rotary, batch.positions, batch.slots,
            heads.query, heads.kv, heads.size, self._padded, BLOCK_SIZE, self.cache.stride(0), per_program,
            pairs, heads.interleaved, *(heads.temperature or Temperature(0, 1)), **options(4),
        )  # fmt: skip

    def attend(self, out: Tensor, qkv: Tensor, batch: AttentionMetadata) -> None:
        """Follows `store`. It leaves alone the rows of `out` that belong to a sequence whose context is given as 0."""
        heads, sequences = self._heads, batch.context_lens.shape[0]
        # Each kernel skips the other's sequences, so a decoding one is computed the same way in any batch.
        prefilled, max_partials = (*self._no_partials, self._no_items), 0
        if batch.max_query_len > 1:
            prefilled, max_partials = self._prefill(out, qkv, batch)
        decoded, decoding, target, max_splits = self._no_partials, 0, 0, 0
        if batch.max_query_len == 1 or sequences > 1:
            (decoded, target, max_splits), decoding = self._decode(out, qkv, batch), sequences
        # Launched after every decode, even with nothing to merge, so that the shortest warm-up compiles it.
        if programs := decoding * heads.query + max_partials * heads.kv * PROGRAMS_PER_PARTIAL.value:
            merge[(programs,)](
                out, *decoded, *prefilled, batch.query_starts, batch.context_lens, decoding, target, max_splits,
                **self._shape, DECODE_KEYS=self._decode_tile.keys, PREFILL_ROWS=self._prefill_tile.rows, **options(4),
            )  # fmt: skip

    def _prefill(self, out: Tensor, qkv: Tensor, batch: AttentionMetadata) -> tuple[tuple[Tensor, Tensor, Tensor], int]:
        heads, tile, tokens = self._heads, self._prefill_tile, qkv.shape[0]
        sequences, table_width = batch.block_tables.shape
        # Each chunk has two tokens or more, and may end in a tile that it does not fill.
        tiles = (tokens * self._group + max(1, min(sequences, tokens // 2)) * (tile.rows - 1)) // tile.rows
        cached = batch.max_context_len - (tokens if sequences == 1 else 2)
        max_partials = plan_partials(tiles, min(cached, heads.window or cached), heads.kv, self._multiprocessors)
        if sequences == 1 and 2 * tiles > max_partials:
            max_partials = 0  # it fills the GPU as it is, which saves launching `merge`
        scratch = (*self._no_partials, self._no_items)
        if max_partials:
            items = qkv.new_empty((max_partials, ITEM_FIELDS.value), dtype=torch.int32)
            scratch = (*self._new_partials(max_partials, heads.kv, tile.rows), items)
        prefill[((tiles + max_partials) * heads.kv,)](
            out, *scratch, qkv, self.cache, self._scales, self.sinks, batch.lookahead,
            batch.query_starts, batch.context_lens, batch.block_tables, table_width, sequences, max_partials,
            **self._constants, ROWS=tile.rows, KEYS=tile.keys, **options(tile.warps, tile.stages),
        )  # fmt: skip
        return scratch, max_partials

    def _decode(self, out: Tensor, qkv: Tensor, batch: AttentionMetadata) -> tuple[tuple[Tensor, Tensor], int, int]:
        heads, tile = self._heads, self._decode_tile
        sequences, table_width = batch.block_tables.shape
        head_tiles = heads.kv * -(-self._group // tile.rows)
        max_span = min(batch.max_context_len, heads.window or batch.max_context_len)
        target, max_splits = plan_splits(sequences * head_tiles, max_span, self._multiprocessors)
        scratch = self._new_partials(sequences, heads.query, max_splits)
        decode[head_tiles, sequences, max_splits](
            out, *scratch, qkv, self.cache, self._scales, self.sinks,
            batch.query_starts, batch.context_lens, batch.block_tables, table_width, target, max_splits,
            **self._constants, ROWS=tile.rows, KEYS=tile.keys, **options(tile.warps, tile.stages),
        )  # fmt: skip
        return scratch, target, max_splits

    def _new_partials(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Each split's result, and the logarithm of its sum of weights."""
        partials = self.cache.new_empty((*shape, self._heads.size), dtype=torch.float32)
        return partials, partials.new_empty(shape)
