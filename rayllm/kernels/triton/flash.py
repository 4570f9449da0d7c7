# mypy: allow-untyped-decorators
"""Long prefill chunks by torch's flash attention and cuDNN's, over keys and values gathered from the paged cache.

A chunk is cut into tiles of queries. The context before a tile is cut into whole segments, which need no mask, and a
remainder, which is attended together with the tile's own keys. The parts are merged by their log-sum-exp. So scratch
memory does not grow with the step or the context, and cuDNN, which builds a plan for each shape, sees only one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayllm.kernels.autotune import OURS, Choice
from rayllm.kernels.interface import AttentionMetadata, Heads
from rayllm.kernels.triton.attention import TritonAttention
from rayllm.kernels.triton.tiles import options, padded
from rayllm.protocol.cache import BLOCK_SIZE

TILE = 2048  # queries; a shorter chunk is left to our kernel
SEGMENT = 8192  # keys; like TILE, a multiple of BLOCK_SIZE
_MERGED_ROWS = 16
_MAX_HEAD_SIZE = 256  # flash attention's

# Attention without a mask. From queries, keys and values, each [1, heads, tokens, size], and the scale, to torch's
# results, of which the first two are the output and the log-sum-exp.
Backend = Callable[[Tensor, Tensor, Tensor, float], Any]


def _flash(queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool = False) -> Any:
    """Unlike the public function, this operator aligns its causal mask to the lower right."""
    return torch._scaled_dot_product_flash_attention(queries, keys, values, is_causal=causal, scale=scale)


def _cudnn(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Any:
    if queries.shape[2] != TILE:
        return _flash(queries, keys, values, scale)
    return torch._scaled_dot_product_cudnn_attention(queries, keys, values, None, compute_log_sumexp=True, scale=scale)


BACKENDS: dict[str, Backend] = {"flash attention": _flash, "cuDNN attention": _cudnn}


def supports(heads: Heads, cache_dtype: torch.dtype) -> bool:
    return heads.window is None and heads.size % 8 == 0 and heads.size <= _MAX_HEAD_SIZE and cache_dtype.itemsize == 2


def new_workspace(heads: Heads, cache: Tensor) -> Tensor:
    """Room for the gathered keys and values. All layers can share one."""
    return cache.new_empty((2, SEGMENT + TILE, heads.kv, heads.size))


@dataclass(frozen=True, slots=True)
class FlashPrefill:
    """Wraps a layer's attention. A step in a graph has no spans, and so passes straight through."""

    ours: TritonAttention
    heads: Heads
    choice: Choice  # of a backend, by the length of the context
    workspace: Tensor

    def __call__(self, qkv: Tensor, batch: AttentionMetadata) -> Tensor:
        if batch.max_query_len < TILE or batch.lookahead is not None:
            return self.ours(qkv, batch)
        taken = [i for i, (count, end) in enumerate(batch.spans) if count >= TILE and self.choice.at(end) != OURS]
        if not taken:
            return self.ours(qkv, batch)
        # Ours skips a sequence that has no context, but still caches its keys and rotates its queries in place.
        context_lens = batch.context_lens.clone()
        for sequence in taken:
            context_lens[sequence].zero_()
        out = self.ours(qkv, replace(batch, context_lens=context_lens))
        queries, results = (x.unflatten(1, (-1, self.heads.size))[:, : self.heads.query] for x in (qkv, out))
        starts = list(accumulate((count for count, _ in batch.spans), initial=0))
        for sequence in taken:
            count, end = batch.spans[sequence]
            table, backend = batch.block_tables[sequence], BACKENDS[self.choice.at(end)]
            for done in range(0, count, TILE):
                tile = slice(starts[sequence] + done, starts[sequence] + min(done + TILE, count))
                self._attend(results[tile], queries[tile], table, end - count + done, backend)
        return out

    def _attend(self, out: Tensor, queries: Tensor, table: Tensor, position: int, backend: Backend) -> None:
        """`out` and `queries` are `[tokens, heads, size]`, and `position` is the first token's."""
        (tokens, heads, size), scale = out.shape, self.heads.scale
        queries, unmasked = queries.transpose(0, 1)[None], position // SEGMENT * SEGMENT
        part, lse, *_ = _flash(queries, *self._gather(table, unmasked, position + tokens), scale, causal=True)
        out.copy_(part[0].transpose(0, 1))
        lse = lse.contiguous()
        for start in range(0, unmasked, SEGMENT):
            part, part_lse, *_ = backend(queries, *self._gather(table, start, start + SEGMENT), scale)
            merge_attention[(-(-tokens * heads // _MERGED_ROWS),)](
                out, lse, part.transpose(1, 2).contiguous(), part_lse.contiguous(), tokens,
                heads, size, padded(size), _MERGED_ROWS, **options(4),
            )  # fmt: skip

    def _gather(self, table: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, each `[1, kv, tokens, size]`. `start` begins a block."""
        _, capacity, kv, size = self.workspace.shape
        gather_blocks[-(-(end - start) // BLOCK_SIZE), 2 * kv](
            self.workspace, self.ours.cache, table, start // BLOCK_SIZE,
            capacity, kv, size, padded(size), BLOCK_SIZE, self.ours.cache.stride(0), **options(4),
        )  # fmt: skip
        gathered = self.workspace[:, : end - start].transpose(1, 2)
        return gathered[0][None], gathered[1][None]


@triton.jit(do_not_specialize=["table", "first"])
def gather_blocks(
    out: tl.tensor,  # [2, CAPACITY, KV, SIZE]
    cache: tl.tensor,  # [blocks, 2, KV, BLOCK, SIZE]
    table: tl.tensor,
    first: tl.tensor,
    CAPACITY: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """The grid is `(blocks, 2 * KV)`."""
    index, head = tl.program_id(0), tl.program_id(1)
    block = tl.load(table + first + index).to(tl.int64)
    slots, dims = tl.arange(0, BLOCK)[:, None], tl.arange(0, PADDED)[None, :]
    values = tl.load(cache + block * STRIDE + (head * BLOCK + slots) * SIZE + dims, dims < SIZE)
    tokens = head // KV * CAPACITY + index * BLOCK + slots
    tl.store(out + (tokens * KV + head % KV) * SIZE + dims, values, dims < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def merge_attention(
    out: tl.tensor,  # [tokens, HEADS, SIZE], as is the part
    lse: tl.tensor,  # [HEADS, tokens], as is the part's
    part: tl.tensor,
    part_lse: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds attention over further keys to `out` and `lse`, in place. A row is a token and a head."""
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    real, at = rows < tokens * HEADS, rows % HEADS * tokens + rows // HEADS
    old, new = tl.load(lse + at, real, 0.0), tl.load(part_lse + at, real, 0.0)
    offsets, held = rows[:, None] * SIZE + dims, real[:, None] & (dims < SIZE)
    before, added = tl.load(out + offsets, held, 0.0).to(tl.float32), tl.load(part + offsets, held, 0.0).to(tl.float32)
    tl.store(out + offsets, before + (added - before) * tl.sigmoid(new - old)[:, None], held)
    tl.debug_barrier()  # several threads read a row's log-sum-exp, and one writes it
    tl.store(lse + at, tl.maximum(old, new) + tl.log(1.0 + tl.exp(-tl.abs(new - old))), real)
