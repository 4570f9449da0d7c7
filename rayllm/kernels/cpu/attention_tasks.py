"""The tasks of paged attention: rotate and store a step's keys and values, attend, and merge.

A row is one query head of one token. Rows that read the same KV head are in one task, so they share its loads.
"""

import math

import numpy as np

from rayllm.kernels.cpu import spans
from rayllm.kernels.cpu.jit import LANES, Pointer, Record, device
from rayllm.kernels.cpu.pointers import floats_at, int32s_at, record_type, stack_floats, stack_words
from rayllm.kernels.cpu.spans import PREFETCH_DISTANCE, SPAN
from rayllm.kernels.cpu.tiles import BLOCK_SIZE, TILE_ROWS
from rayllm.kernels.cpu.vectors import load_first, scatter_first, store_first

_TASK_ROWS = 4 * TILE_ROWS
STORE_TOKENS = 4
_PREFETCH_ENTRIES = 4 * SPAN // BLOCK_SIZE + PREFETCH_DISTANCE  # the keys and the values of two spans

# The tasks' and tensors' addresses, and a layer's shape. `positions` is the rotary table's length, or 0.
_WORDS = ["store", "attend", "merge", "cache", "rotary", "positions", "blocks", "kv", "group", "size", "window"]
# `sinks` is an address or 0, `pairs` are those that turn, and `period`, `offset` and `strength` are a `Temperature`.
_WORDS += ["chunked", "sinks", "pairs", "interleaved", "period", "offset"]
_WORDS += ["page_stride"]  # the values from one block's page to the next
_FLOATS = ["strength", "scale"]
LAYER_FIELDS = np.dtype([(name, np.int64) for name in _WORDS] + [(name, np.float32) for name in _FLOATS], align=True)
LAYER, _ = record_type(LAYER_FIELDS)

# Some rows of one sequence and KV head. `token` and `position` are those of the sequence's first query, and `table` is
# the address of its block table. If `span` is not negative, the task computes only that span's partial results.
# `lookahead` is the address of the batch's, or 0.
_TASK_WORDS = ["table", "token", "position", "head", "row", "rows", "span", "lookahead"]
_TASK_FIELDS = np.dtype([(name, np.int64) for name in _TASK_WORDS], align=True)
_, _task_at = record_type(_TASK_FIELDS)
TASK_BYTES = _TASK_FIELDS.itemsize


@device
def _rotate(x: Pointer, angles: Pointer, pairs: int, interleaved: int) -> None:
    if interleaved:
        for i in range(pairs):
            even, odd = x[2 * i], x[2 * i + 1]
            x[2 * i] = even * angles[i] - odd * angles[pairs + i]
            x[2 * i + 1] = odd * angles[i] + even * angles[pairs + i]
        return
    for i in range(0, pairs, LANES):
        first, second = load_first(x + i, pairs - i), load_first(x + (pairs + i), pairs - i)
        cos, sin = load_first(angles + i, pairs - i), load_first(angles + (pairs + i), pairs - i)
        store_first(x + i, first * cos - second * sin, pairs - i)
        store_first(x + (pairs + i), second * cos + first * sin, pairs - i)


def store(
    index: int, layer: Record, cache: Pointer, qkv: Pointer, positions: Pointer, slots: Pointer, tokens: int
) -> None:
    size, query_heads = layer.size, layer.kv * layer.group
    for token in range(index * STORE_TOKENS, min(tokens, (index + 1) * STORE_TOKENS)):
        heads = qkv + token * (query_heads + 2 * layer.kv) * size
        if layer.positions:
            angles = floats_at(layer.rotary) + positions[token] * 2 * layer.pairs
            for head in range(query_heads + layer.kv):
                _rotate(heads + head * size, angles, layer.pairs, layer.interleaved)
        if layer.strength:
            gain = 1 + layer.strength * math.log(1 + (positions[token] + layer.offset) // layer.period)
            for i in range(query_heads * size):
                heads[i] *= gain
        block, offset = divmod(slots[token], BLOCK_SIZE)
        for head in range(layer.kv):
            target = cache + block * layer.page_stride + head * 2 * BLOCK_SIZE * size
            key, value = heads + (query_heads + head) * size, heads + (query_heads + layer.kv + head) * size
            for i in range(0, size, LANES):
                scatter_first(target + (i * BLOCK_SIZE + offset), BLOCK_SIZE, load_first(key + i, size - i), size - i)
                scatter_first(target + ((BLOCK_SIZE + offset) * size + i), 1, load_first(value + i, size - i), size - i)


@device
def _row_offset(layer: Record, task: Record, row: int, token_heads: int) -> int:
    token, member = divmod(task.row + row, layer.group)
    return int(((task.token + token) * token_heads + task.head * layer.group + member) * layer.size)


@device
def first_visible(layer: Record, position: int) -> int:
    return int(position - position % layer.window if layer.chunked else max(0, position + 1 - layer.window))


@device
def _begin(result: Pointer, layer: Record, task: Record, row: int) -> None:
    spans.clear(result, layer.size)
    if layer.sinks:
        spans.add_sink(result, floats_at(layer.sinks)[task.head * layer.group + (task.row + row) % layer.group])


@device
def _last_visible(layer: Record, task: Record, row: int) -> int:
    token = (task.row + row) // layer.group
    return int(task.position + token + (int32s_at(task.lookahead)[task.token + token] if task.lookahead else 0))


@device
def _key_range(layer: Record, task: Record) -> tuple[int, int]:
    """The first and the last position that a task reads."""
    first = first_visible(layer, task.position + task.row // layer.group)
    last = _last_visible(layer, task, task.rows - 1)
    if task.span >= 0:
        return max(first, task.span * SPAN), min(last, task.span * SPAN + SPAN - 1)
    return first, last


@device
def _list_blocks(prefetch: Pointer, layer: Record, task: Record, first: int, last: int) -> int:
    """List the offsets of the keys, then of the values, for the rest of `first`'s span. Returns their number."""
    start, stop = first // BLOCK_SIZE, min(last, first | (SPAN - 1)) // BLOCK_SIZE + 1
    half = BLOCK_SIZE * layer.size
    for i in range(stop - start):
        prefetch[i] = int32s_at(task.table)[start + i] * layer.page_stride + task.head * 2 * half
        prefetch[stop - start + i] = prefetch[i] + half
    return 2 * (stop - start)


@device
def _plan_prefetch(prefetch: Pointer, layer: Record, plan: int, index: int, tasks: int, origin: int) -> None:
    """List the blocks that this thread will read from position `origin` on, assuming that it takes the next task."""
    for i in range(_PREFETCH_ENTRIES):
        prefetch[i] = 0
    task = _task_at(plan + index * TASK_BYTES)
    first, last = _key_range(layer, task)
    count = _list_blocks(prefetch, layer, task, max(first, origin), last)
    if origin + SPAN <= last:
        _list_blocks(prefetch + count, layer, task, origin + SPAN, last)
    elif index + 1 < tasks:
        task = _task_at(plan + (index + 1) * TASK_BYTES)
        first, last = _key_range(layer, task)
        _list_blocks(prefetch + count, layer, task, first, last)


def attend(
    index: int, layer: Record, cache: Pointer, plan: int, tasks: int, qkv: Pointer, out: Pointer, shared: Pointer
) -> None:
    task = _task_at(plan + index * TASK_BYTES)
    size, rows, stride = layer.size, task.rows, spans.partial_size(layer.size)
    queries = stack_floats(_TASK_ROWS * size)  # [tiles, size, TILE_ROWS]
    results, partials = stack_floats(_TASK_ROWS * stride), stack_floats(TILE_ROWS * stride)
    scores = stack_floats(TILE_ROWS * SPAN)
    keys, values, prefetch = stack_words(SPAN // LANES), stack_words(SPAN), stack_words(_PREFETCH_ENTRIES)
    positions, starts, stops = stack_words(_TASK_ROWS), stack_words(TILE_ROWS), stack_words(TILE_ROWS)

    for row in range(rows):
        positions[row] = task.position + (task.row + row) // layer.group
        query = qkv + _row_offset(layer, task, row, layer.kv * (layer.group + 2))
        column = queries + (row // TILE_ROWS * size * TILE_ROWS + row % TILE_ROWS)
        for i in range(0, size, LANES):
            scatter_first(column + i * TILE_ROWS, TILE_ROWS, load_first(query + i, size - i) * layer.scale, size - i)
        _begin(results + row * stride, layer, task, row)

    first, last = _key_range(layer, task)
    if task.span >= 0:
        partials = shared + index * layer.group * stride
    head = task.head * 2 * BLOCK_SIZE * size
    for origin in range(first - first % SPAN, last + 1, SPAN):
        spans.locate(keys, values, int32s_at(task.table), origin, first, last, size, layer.page_stride, head)
        _plan_prefetch(prefetch, layer, plan, index, tasks, origin)
        for top in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - top)
            for row in range(height):
                starts[row] = min(max(first_visible(layer, positions[top + row]) - origin, 0), SPAN)
                stops[row] = min(max(_last_visible(layer, task, top + row) + 1 - origin, 0), SPAN)
            tile = partials + top * stride if task.span >= 0 else partials
            own, ahead = queries + top * size, prefetch + PREFETCH_DISTANCE
            spans.attend_span(tile, height, own, starts, stops, cache, keys, values, scores, size, ahead, top == 0)
            for row in range(height):
                if task.span < 0 and starts[row] < stops[row]:
                    spans.merge_state(results + (top + row) * stride, tile + row * stride, size)
    if task.span < 0:
        for row in range(rows):
            spans.finish(out + _row_offset(layer, task, row, layer.kv * layer.group), results + row * stride, size)


def merge(index: int, layer: Record, plan: int, out: Pointer, shared: Pointer) -> None:
    """The task of a decoding token's first span merges all its spans, whose tasks follow it in the plan."""
    task = _task_at(plan + index * TASK_BYTES)
    stride = spans.partial_size(layer.size)
    result = stack_floats(stride)
    if task.span == first_visible(layer, task.position) // SPAN:
        for row in range(task.rows):
            _begin(result, layer, task, row)
            for other in range(index, index + task.position // SPAN + 1 - task.span):
                spans.merge_state(result, shared + (other * layer.group + row) * stride, layer.size)
            spans.finish(out + _row_offset(layer, task, row, layer.kv * layer.group), result, layer.size)


@device
def plan_tasks(
    layer: Record, starts: Pointer, lens: Pointer, tables: int, lookahead: int, sequences: int, width: int, plan: int
) -> int:
    """Count the tasks, and write them at the address `plan` unless it is 0."""
    count = 0
    for sequence in range(sequences):
        tokens = starts[sequence + 1] - starts[sequence]
        position, rows = lens[sequence] - tokens, tokens * layer.group
        first_span, last_span = first_visible(layer, position) // SPAN, position // SPAN
        if tokens > 1 or first_span == last_span:
            first_span = last_span = -1
        for head in range(layer.kv):
            for row in range(0, rows, _TASK_ROWS):
                for span in range(first_span, last_span + 1):
                    if plan:
                        task = _task_at(plan + count * TASK_BYTES)
                        task.table = tables + 4 * sequence * width
                        task.token, task.position, task.lookahead = starts[sequence], position, lookahead
                        task.head, task.row, task.rows, task.span = head, row, min(_TASK_ROWS, rows - row), span
                    count += 1
    return count
