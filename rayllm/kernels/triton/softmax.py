# mypy: allow-untyped-decorators
"""The inner loop of prefill and decode: a tile of queries attends to one sequence's paged keys and values."""

import triton
import triton.language as tl


@triton.jit
def attend(
    queries: tl.tensor,  # [rows, padded size]
    positions: tl.tensor,  # [rows]
    last_visible: tl.tensor,  # [rows]
    cache: tl.tensor,
    scales: tl.tensor,  # [2, KV] float32 if the cache is FP8, else None
    sinks: tl.tensor,  # [rows] float32 in base 2, or None
    kv_head: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    full_start: tl.tensor,
    full_end: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,  # from one block's page to the next
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to positions `start:end`. Every row sees all of `full_start:full_end`, if given, so it needs no mask.

    Returns the result, and the base-2 logarithm of each row's sum of weights.
    """
    cache += kv_head * (BLOCK * SIZE)
    # The keys' scale folds into the softmax's and the values' into the result, so the loop multiplies by neither.
    scale = SCALE if scales is None else tl.load(scales + kv_head) * SCALE
    acc = tl.zeros(queries.shape, tl.float32)
    # Finite, because a window can hide a whole tile from a row, and -inf minus -inf is NaN.
    row_max = tl.full(positions.shape, -1e30, tl.float32)
    row_sum = tl.zeros(positions.shape, tl.float32)
    if sinks is not None:  # a score that has been seen already, and whose value is zero
        row_max = tl.maximum(row_max, sinks)
        row_sum = tl.exp2(sinks - row_max)

    first = start // KEYS
    full_first = 0
    full_tiles = 0
    if full_start is not None:
        full_first = tl.cdiv(full_start, KEYS)
        full_tiles = tl.maximum(full_end // KEYS - full_first, 0)
        for tile in range(full_first, full_first + full_tiles):
            acc, row_max, row_sum = _attend_tile(
                acc, row_max, row_sum, queries, positions, last_visible, cache, table, tile, start, end,
                scale, KV, SIZE, WINDOW, CHUNKED, BLOCK, STRIDE, KEYS, False,
            )  # fmt: skip
    # The order of tiles does not matter, so one loop takes both masked edges by skipping the unmasked tiles.
    # The edges are only a tile or two, too few to be worth the registers that pipelining takes.
    for edge in tl.range(first, tl.cdiv(end, KEYS) - full_tiles, num_stages=None if full_start is None else 1):
        acc, row_max, row_sum = _attend_tile(
            acc, row_max, row_sum, queries, positions, last_visible, cache, table,
            tl.where(edge < full_first, edge, edge + full_tiles), start, end,
            scale, KV, SIZE, WINDOW, CHUNKED, BLOCK, STRIDE, KEYS, True,
        )  # fmt: skip
    gain = 1.0 if scales is None else tl.load(scales + KV + kv_head)
    return acc * (gain / row_sum)[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _attend_tile(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, in base 2."""
    lanes = tl.arange(0, KEYS)
    columns = tile * KEYS + lanes
    dims = tl.arange(0, queries.shape[1])[None, :]
    entries = table + tile * (KEYS // BLOCK) + lanes // BLOCK
    if MASKED:
        # A stale slot must not even be loaded: its weight would be zero, but zero times NaN is NaN.
        live = (columns >= start) & (columns < end)
        blocks = tl.load(entries, live, 0)
        wanted = live[:, None] & (dims < SIZE)
    else:
        blocks = tl.load(entries)
        wanted = dims < SIZE
    pointers = cache + blocks.to(tl.int64)[:, None] * STRIDE + ((lanes % BLOCK * SIZE)[:, None] + dims)
    keys = tl.load(pointers, wanted, 0.0).to(queries.dtype)  # an FP8 cache is upcast, so that queries stay exact
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if MASKED:
        visible = columns[None, :] <= last_visible[:, None]
        if WINDOW is not None:
            visible &= columns[None, :] >= oldest_visible(positions, WINDOW, CHUNKED)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    values = tl.load(pointers + KV * BLOCK * SIZE, wanted, 0.0).to(queries.dtype)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def load_sinks(sinks: tl.tensor, heads: tl.tensor, split: tl.tensor) -> tl.tensor:
    """Only a context's first split counts them, so merging needs to know nothing of them."""
    return tl.where(split == 0, tl.load(sinks + heads), float("-inf"))


@triton.jit
def oldest_visible(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    oldest = 0
    if CHUNKED:
        oldest = position // WINDOW * WINDOW
    elif WINDOW is not None:
        oldest = tl.maximum(position + 1 - WINDOW, 0)
    return oldest
