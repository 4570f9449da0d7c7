# mypy: allow-untyped-decorators
"""Attention for the sequences that have one new token, with split-KV as in Flash-Decoding.

A context is cut into splits that run in parallel, and `merge` combines them. The host sets only the maximum
number of splits. Each sequence picks its own number on the device, so one grid is right for any lengths.
"""

import triton
import triton.language as tl

from rayllm.kernels.triton.softmax import attend, load_sinks, oldest_visible
from rayllm.kernels.triton.splits import MAX_SPLITS

_MIN_SPLIT_LEN = tl.constexpr(128)  # tokens; a shorter split would not be worth its merge
_MAX_SPLIT_LEN = tl.constexpr(2048)  # tokens; more would leave a full batch waiting for its one long sequence


def plan_splits(programs_per_split: int, max_span: int, multiprocessors: int) -> tuple[int, int]:
    """How many splits for each sequence would fill the GPU, and the most that any sequence may have."""
    target = max(1, 3 * multiprocessors // programs_per_split)  # about three programs fit a multiprocessor
    wanted = max(min(target, -(-max_span // _MIN_SPLIT_LEN.value)), -(-max_span // _MAX_SPLIT_LEN.value))
    affordable = 64 * multiprocessors // programs_per_split  # bounds the scratch memory and the idle programs
    return target, max(1, min(wanted, affordable, MAX_SPLITS.value))


@triton.jit
def split_context(
    context_len: tl.tensor,
    target: tl.tensor,
    max_splits: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the first split starts, the length of a split, and their number. Splits are whole tiles, none empty."""
    origin = oldest_visible(context_len - 1, WINDOW, CHUNKED) // KEYS * KEYS
    span = context_len - origin
    wanted = tl.maximum(tl.minimum(target, tl.cdiv(span, _MIN_SPLIT_LEN)), tl.cdiv(span, _MAX_SPLIT_LEN))
    split_len = tl.cdiv(span, tl.minimum(wanted, max_splits) * KEYS) * KEYS
    return origin, split_len, tl.cdiv(span, split_len)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "block_tables", "table_width", "target", "max_splits"])
def decode(
    out: tl.tensor,
    partials: tl.tensor,  # [sequences, query heads, max_splits, size] float32
    lse: tl.tensor,  # [sequences, query heads, max_splits] float32
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,  # [query heads] float32 in base 2, or None
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    target: tl.tensor,
    max_splits: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is `(KV * cdiv(GROUP, ROWS), sequences, max_splits)`. A row is one of the group's query heads."""
    kv_head = tl.program_id(0) % KV
    sequence = tl.program_id(1)
    split = tl.program_id(2)
    token = tl.load(query_starts + sequence).to(tl.int64)
    context_len = tl.load(context_lens + sequence)
    if (tl.load(query_starts + sequence + 1) != token + 1) | (context_len == 0):
        return
    origin, split_len, splits = split_context(context_len, target, max_splits, WINDOW, CHUNKED, KEYS)
    if split >= splits:
        return

    rows = tl.program_id(0) // KV * ROWS + tl.arange(0, ROWS)
    heads = kv_head * GROUP + rows
    dims = tl.arange(0, PADDED)[None, :]
    real = (rows < GROUP)[:, None] & (dims < SIZE)
    queries = tl.load(qkv + token * ((GROUP + 2) * KV * SIZE) + heads[:, None] * SIZE + dims, real, 0.0)

    start = tl.maximum(origin + split * split_len, oldest_visible(context_len - 1, WINDOW, CHUNKED))
    end = tl.minimum(origin + (split + 1) * split_len, context_len)
    row_sinks = None if sinks is None else load_sinks(sinks, kv_head * GROUP + tl.minimum(rows, GROUP - 1), split)
    # All tiles are masked. That is free while waiting on memory, whereas a second loop would drain the pipeline.
    positions = tl.full([ROWS], context_len - 1, tl.int32)
    result, split_lse = attend(
        queries, positions, positions, cache, scales, row_sinks, kv_head,
        block_tables + sequence * table_width, start, None, None, end,
        SCALE, KV, SIZE, WINDOW, CHUNKED, BLOCK, STRIDE, KEYS,
    )  # fmt: skip
    if splits == 1:
        tl.store(out + token * (GROUP * KV * SIZE) + heads[:, None] * SIZE + dims, result, real)
    else:
        entries = (sequence * (GROUP * KV) + heads) * max_splits + split
        tl.store(partials + entries[:, None] * SIZE + dims, result, real)
        tl.store(lse + entries, split_lse, rows < GROUP)
