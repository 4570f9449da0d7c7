"""The inner loop of every matmul: a tile of up to `TILE_ROWS` rows by two vectors, held in registers.

Each sum takes its terms one at a time in rising order, in a lane of its own. So a row's result is the same in a tile
of any height, which is why a token's result does not depend on its batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rayllm.kernels.cpu.jit import LANES, REGISTERS, ZEN
from rayllm.kernels.cpu.pointers import BFLOAT16, FLOAT32, INT64, WORD, call, instruction
from rayllm.kernels.cpu.vectors import (
    IR_FLOATS,
    IR_INTS,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_load_floats,
    emit_store,
)

# Four registers hold operands. More than 12 rows would run out of registers for their addresses.
TILE_ROWS = min(12, (REGISTERS - 4) // 2)
TILE_COLUMNS = 2 * LANES
BLOCK_SIZE = 16  # tokens in a block of the KV cache: a whole number of vectors on every host
# Weights are read as this many streams, the fastest number for an Intel core, for Zen 4 and 5, and for an older Zen.
PLANES = 8 if not ZEN else 1 if LANES == 16 else 4

_word = ir.IntType(64)


def gep(builder: Any, address: Any, *terms: tuple[Any, Any]) -> Any:
    """`address` advanced by `index * stride` elements for each `(index, stride)`."""
    for term in terms:
        index, stride = (_word(value) if isinstance(value, int) else value for value in term)
        address = builder.gep(address, [builder.mul(index, stride)])
    return address


def each_height(builder: Any, rows: Any, max_rows: int) -> Iterator[int]:
    """Emit a switch on `rows`. The body of the caller's loop emits the case for each height from 1 to `max_rows`."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(rows, end)
    for height in range(1, max_rows + 1):
        switch.add_case(_word(height), case := builder.append_basic_block(f"tile.{height}"))
        builder.position_at_end(case)
        yield height
        builder.branch(end)
    builder.position_at_end(end)


def emit_prefetch(builder: Any, address: Any, level: int) -> None:
    """Start a read into that level of the cache. It never faults, so the address may lie past the end."""
    read, locality, data = (ir.IntType(32)(value) for value in (0, 4 - level, 1))
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)


@contextmanager
def _nested_range(builder: Any, depth: Any, inner_size: int) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over `(k, *divmod(k, inner_size))` for k below `depth`, without dividing."""
    if inner_size == 1:
        with rolled_range(builder, depth) as k:
            yield k, k, _word(0)
        return
    with cgutils.for_range_slice(builder, _word(0), depth, _word(inner_size)) as (start, outer):
        count = call(builder, "llvm.smin.i64", _word, builder.sub(depth, start), _word(inner_size))
        with rolled_range(builder, count) as inner:
            yield builder.add(start, inner), outer, inner


@contextmanager
def rolled_range(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM must not unroll: it would hoist a tile's loads together, and spill the sums."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        latch = builder.block
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
    identity = ir.values.MDValue(builder.module, [hint], name=str(len(builder.module.metadata)))
    identity.operands = (identity, hint)  # LLVM requires a loop's metadata to refer to itself first
    latch.terminator.set_metadata("llvm.loop", identity)


def _emit_tile(
    builder: Any,
    rows: Any,
    depth: Any,
    left: Callable[[int, Any], Any],
    right: Callable[[int, Any, Any], tuple[Any, Any]],
    out: Callable[[int], Any],
    accumulate: bool = False,
    inner_size: int = 1,
) -> None:
    """`out(row) = sum(left(row, k) * right(rows, *divmod(k, inner_size)) for k in range(depth))`, for each height."""
    for height in each_height(builder, rows, TILE_ROWS):
        targets = [gep(builder, out(row), (half, LANES)) for row in range(height) for half in range(2)]
        sums = [
            cgutils.alloca_once_value(builder, emit_load(builder, target, IR_FLOATS) if accumulate else IR_FLOATS(None))
            for target in targets
        ]
        with _nested_range(builder, depth, inner_size) as (k, outer, inner):
            vectors = right(height, outer, inner)
            for row in range(height):
                factor = emit_broadcast(builder, builder.load(left(row, k)))
                for vector, total in zip(vectors, sums[2 * row : 2 * row + 2], strict=True):
                    builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)
        for target, total in zip(targets, sums, strict=True):
            emit_store(builder, target, builder.load(total))


def _load_pair(builder: Any, kind: Any, address: Any) -> tuple[Any, Any]:
    """Convert `TILE_COLUMNS` stored values to two vectors. No other part of a matmul depends on the weights' format."""
    if kind == BFLOAT16:
        # A word holds a lane of each vector, so widening is one shift and one mask.
        words = emit_load(builder, address, IR_INTS)
        low, high = builder.shl(words, IR_INTS(16)), builder.and_(words, IR_INTS(-(1 << 16)))
        return builder.bitcast(low, IR_FLOATS), builder.bitcast(high, IR_FLOATS)
    return emit_load_floats(builder, kind, address), emit_load_floats(builder, kind, gep(builder, address, (1, LANES)))


@instruction(WORD, None, WORD, WORD)
def pair_offset(builder: Any, pointer: Any, half: Any, lane: Any) -> Any:
    """Where a lane of the first or second vector is stored among `TILE_COLUMNS` values of the pointer's format."""
    if pointer[0] == BFLOAT16:
        return builder.add(builder.mul(lane, _word(2)), half)
    return builder.add(builder.mul(half, _word(LANES)), lane)


@instruction(types.void, FLOAT32, WORD, FLOAT32, WORD, None, WORD, WORD, WORD)
def weight_tile(
    builder: Any, out: Any, rows: Any, x: Any, depth: Any, panel: Any, plane_size: Any, ahead: Any, pace: Any
) -> None:
    """`out[rows, TILE_COLUMNS] = x[rows, depth] @ weights[depth, TILE_COLUMNS]`.

    Row k of the weights is row `k // PLANES` of plane `k % PLANES`, and the planes lie `plane_size` apart from `panel`
    on. In each plane, prefetching starts `ahead` values in and advances by `pace` for each row.
    """
    kind, weights = panel

    def right(height: int, outer: Any, inner: Any) -> tuple[Any, Any]:
        plane = gep(builder, weights, (inner, plane_size))
        coming = gep(builder, builder.gep(plane, [ahead]), (outer, pace))
        level = 1 if height < TILE_ROWS // 2 else 2  # a short tile is usually alone, and prefetches close by
        emit_prefetch(builder, coming, level)
        if kind == FLOAT32 and LANES == 16:  # a row spans two cache lines
            emit_prefetch(builder, gep(builder, coming, (1, LANES)), level)
        return _load_pair(builder, kind, gep(builder, plane, (outer, TILE_COLUMNS)))

    def left(row: int, k: Any) -> Any:
        return builder.gep(gep(builder, x, (row, depth)), [k])

    _emit_tile(builder, rows, depth, left, right, lambda row: gep(builder, out, (row, TILE_COLUMNS)), inner_size=PLANES)


def _prefetcher(builder: Any, base: Any, prefetch: tuple[Any, Any]) -> Callable[[Any], None]:
    """`prefetch` is `(blocks, start, pace)`. Step k prefetches `start + k * pace` past a tile's entries in `blocks`."""
    blocks, start, pace = cgutils.unpack_tuple(builder, prefetch[1])
    offsets = [builder.load(gep(builder, blocks, (i, 1))) for i in range(TILE_COLUMNS // BLOCK_SIZE)]
    addresses = [builder.gep(base, [builder.add(offset, start)]) for offset in offsets]

    def fetch(k: Any) -> None:
        for address in addresses:
            emit_prefetch(builder, gep(builder, address, (k, pace)), 1)

    return fetch


@instruction(types.void, FLOAT32, WORD, WORD, FLOAT32, WORD, None, INT64, None)
def key_tile(
    builder: Any, out: Any, stride: Any, rows: Any, queries: Any, size: Any, cache: Any, offsets: Any, prefetch: Any
) -> None:
    """`out[rows, TILE_COLUMNS] = queries[size, TILE_ROWS].T @ keys`, with `stride` between the rows of `out`.

    Each vector of tokens starts at its own `cache[offsets[i]]`.
    """
    kind, base = cache
    starts = [builder.gep(base, [builder.load(gep(builder, offsets, (i, 1)))]) for i in range(2)]
    fetch = _prefetcher(builder, base, prefetch)

    def right(height: int, k: Any, inner: Any) -> tuple[Any, Any]:
        fetch(k)
        low, high = (emit_load_floats(builder, kind, gep(builder, start, (k, BLOCK_SIZE))) for start in starts)
        return low, high

    def left(row: int, k: Any) -> Any:
        return gep(builder, queries, (k, TILE_ROWS), (row, 1))

    _emit_tile(builder, rows, size, left, right, lambda row: gep(builder, out, (row, stride)))


@instruction(types.void, FLOAT32, WORD, WORD, FLOAT32, WORD, WORD, None, INT64, None)
def value_tile(
    builder: Any,
    out: Any,
    stride: Any,
    rows: Any,
    weights: Any,
    pitch: Any,
    tokens: Any,
    cache: Any,
    offsets: Any,
    prefetch: Any,
) -> None:
    """`out[rows, TILE_COLUMNS] += weights[rows, tokens] @ values`, where token k's start at `cache[offsets[k]]`.

    `stride` is the row stride of `out`, and `pitch` that of `weights`.
    """
    kind, base = cache
    fetch = _prefetcher(builder, base, prefetch)

    def right(height: int, k: Any, inner: Any) -> tuple[Any, Any]:
        fetch(k)
        return _load_pair(builder, kind, builder.gep(base, [builder.load(builder.gep(offsets, [k]))]))

    def left(row: int, k: Any) -> Any:
        return builder.gep(gep(builder, weights, (row, pitch)), [k])

    _emit_tile(builder, rows, tokens, left, right, lambda row: gep(builder, out, (row, stride)), accumulate=True)
