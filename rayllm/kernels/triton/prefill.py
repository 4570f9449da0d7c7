# mypy: allow-untyped-decorators
"""Attention for the sequences that have more than one new token."""

import triton
import triton.language as tl

from rayllm.kernels.triton.softmax import attend, load_sinks, oldest_visible
from rayllm.kernels.triton.splits import find_item

# What `merge` needs to know of a partial result: its tile's splits (0 if unused), its split, its first row, its rows.
ITEM_FIELDS = tl.constexpr(4)


@triton.jit(
    do_not_specialize=[
        "lookahead",
        "query_starts",
        "context_lens",
        "block_tables",
        "table_width",
        "sequences",
        "max_partials",
    ]
)
def prefill(
    out: tl.tensor,
    partials: tl.tensor,  # [max_partials, KV, ROWS, size] float32
    lse: tl.tensor,  # [max_partials, KV, ROWS] float32
    items: tl.tensor,  # [max_partials, ITEM_FIELDS] int32
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,  # [query heads] float32 in base 2, or None
    lookahead: tl.tensor,  # [tokens] int32, or None
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    sequences: tl.tensor,
    max_partials: tl.tensor,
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
    """One program for each KV head and work item, in a grid of at least `(tiles + max_partials) * KV`.

    A row is a token and one of the group's query heads. Rows run on across tiles, so no group size wastes any.
    """
    item = tl.program_id(0) // KV
    kv_head = tl.program_id(0) % KV
    sequence, index, splits, partial, used = find_item(
        item, query_starts, context_lens, sequences, max_partials, GROUP, WINDOW, CHUNKED, ROWS
    )
    if (kv_head == 0) & (item >= used) & (item < max_partials):
        tl.store(items + item * ITEM_FIELDS, 0)
    if splits == 0:
        return

    first_token = tl.load(query_starts + sequence)
    end_token = tl.load(query_starts + sequence + 1)
    # Backwards, so that a sequence's longest rows start first and its shortest fill the last wave.
    tile = tl.cdiv((end_token - first_token) * GROUP, ROWS) - 1 - index // splits
    split = index % splits
    first_row = first_token * GROUP + tile * ROWS
    last_row = tl.minimum(first_row + ROWS, end_token * GROUP) - 1
    if (kv_head == 0) & (splits > 1):
        tl.store(items + partial * ITEM_FIELDS, splits)
        tl.store(items + partial * ITEM_FIELDS + 1, split)
        tl.store(items + partial * ITEM_FIELDS + 2, first_row)
        tl.store(items + partial * ITEM_FIELDS + 3, last_row + 1 - first_row)

    # Spare rows repeat the last one, so that every row is a real query.
    rows = first_row + tl.arange(0, ROWS)
    real_rows = tl.minimum(rows, last_row)
    dims = tl.arange(0, PADDED)[None, :]
    source = locate_rows(qkv, real_rows, kv_head, (GROUP + 2) * KV, GROUP, SIZE)
    queries = tl.load(source[:, None] + dims, dims < SIZE, 0.0)

    shift = tl.load(context_lens + sequence) - end_token  # from a token's index to its position
    earliest = shift + first_row // GROUP
    latest = shift + last_row // GROUP
    positions = shift + real_rows // GROUP
    last_visible, last = positions, latest
    if lookahead is not None:
        last_visible += tl.load(lookahead + real_rows // GROUP)
        last += tl.load(lookahead + last_row // GROUP)
    # Only the keys that all rows see are cut up, so no row finds a split empty. The outer splits take the edges.
    full_start, full_end = oldest_visible(latest, WINDOW, CHUNKED), earliest + 1
    oldest = oldest_visible(earliest, WINDOW, CHUNKED)
    start = tl.where(split == 0, oldest, _cut(full_start, full_end, split, splits, KEYS))
    end = tl.where(split == splits - 1, last + 1, _cut(full_start, full_end, split + 1, splits, KEYS))
    row_sinks = None if sinks is None else load_sinks(sinks, kv_head * GROUP + real_rows % GROUP, split)
    result, split_lse = attend(
        queries, positions, last_visible, cache, scales, row_sinks, kv_head, block_tables + sequence * table_width,
        start, tl.maximum(full_start, start), tl.minimum(full_end, end), end,
        SCALE, KV, SIZE, WINDOW, CHUNKED, BLOCK, STRIDE, KEYS,
    )  # fmt: skip
    real = (rows <= last_row)[:, None] & (dims < SIZE)
    if splits == 1:
        tl.store(locate_rows(out, rows, kv_head, GROUP * KV, GROUP, SIZE)[:, None] + dims, result, real)
    else:
        entries = (partial * KV + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(partials + entries[:, None] * SIZE + dims, result, real)
        tl.store(lse + entries, split_lse, rows <= last_row)


@triton.jit
def _cut(start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Where a split of `start:end` begins, rounded down to a whole tile of keys."""
    return (start + (end - start) * split // splits) // KEYS * KEYS


@triton.jit
def locate_rows(
    tensor: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Where a KV head's rows, counted from the step's first token, start in a `[tokens, HEADS, SIZE]` tensor."""
    return tensor + ((rows // GROUP).to(tl.int64) * HEADS + (kv_head * GROUP + rows % GROUP)) * SIZE
