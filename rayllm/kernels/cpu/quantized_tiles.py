"""The inner loops of matmuls with quantized weights and with experts: a tile of rows by one panel, in registers.

A panel is `COLUMNS` outputs. A step multiplies one of its inputs, or `STEP_INPUTS`, and a block is `STEPS` steps.
Each sum takes its terms in rising order in a lane of its own, so a row's result is the same in a tile of any height.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rayllm.kernels.cpu.jit import LANES, REGISTERS
from rayllm.kernels.cpu.pointers import BFLOAT16, CACHE_LINE_BYTES, FLOAT16, FLOAT32, WORD, call, instruction
from rayllm.kernels.cpu.tiles import PLANES, each_height, emit_prefetch, gep, rolled_range
from rayllm.kernels.cpu.vectors import (
    IR_FLOATS,
    IR_INTS,
    VECTOR,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_load_floats,
    emit_store,
)

# Each sum is a chain of dependent operations, so a single row needs four of them to keep up with memory.
VECTORS = 4 if REGISTERS == 32 else 2
COLUMNS = VECTORS * LANES
ROWS = (REGISTERS - VECTORS - 2) // VECTORS
STEPS = 8
_UNROLLED_ROWS = 4  # a taller tile of PAIRS would spill its sums
STREAM_STEPS = STEPS if PLANES == 1 else 1  # steps that are adjacent in memory: all, if one stream reads fastest

# The type of the pointer to a matrix tells the compiler its format. Offsets are always in bytes.
INT8 = types.CPointer(types.int8)
FP8 = types.CPointer(types.uint8)
INT4 = types.CPointer(types.uint32)  # a byte holds a lane of two neighbouring vectors
NVFP4 = types.CPointer(types.uint64)  # FP4 is laid out as INT4 is
MXFP4 = types.CPointer(types.int64)
FP4 = (NVFP4, MXFP4)
VNNI = types.CPointer(types.int32)  # int8 plus 128, with four inputs in each lane, for `vpdpbusd`
PAIRS = types.CPointer(types.float64)  # int8, with two inputs in each lane, for `vpmaddwd`
STEP_INPUTS = {PAIRS: 2, VNNI: 4}
_BITS = {INT4: 4, NVFP4: 4, MXFP4: 4, INT8: 8, FP8: 8, BFLOAT16: 16, FLOAT16: 16, FLOAT32: 32, PAIRS: 16, VNNI: 32}
STEP_BYTES = {kind: bits * COLUMNS // 8 for kind, bits in _BITS.items()}

# A VNNI block multiplies this many activations, quantized to int8 together. A float32 scale and an int32 follow them.
BLOCK_INPUTS = 4 * STEPS
BLOCK_WORDS = STEPS + 2
# PAIRS multiplies activations that are quantized to int16 in groups, whose sums fit an int32. A row's scales end it,
# the first group's last.
PAIR_GROUP = 256

_word, _int, _byte = ir.IntType(64), ir.IntType(32), ir.IntType(8)
_BYTES = ir.VectorType(_byte, LANES)


def _step_address(
    builder: Any, kind: Any, panel: tuple[Any, ...], height: int, block: Any, step: Any, prefetch: bool = True
) -> Any:
    """The address of a step's weights. It also prefetches later ones."""
    qweight, start, step_stride, ahead, pace = panel
    plane = gep(builder, builder.bitcast(qweight, cgutils.voidptr_t), (start, 1), (step, step_stride))
    for line in range(0, STEP_BYTES[kind] * prefetch, CACHE_LINE_BYTES):
        coming = gep(builder, plane, (ahead, 1), (block, pace), (line, 1))
        emit_prefetch(builder, coming, 1 if height < ROWS // 2 else 2)
    return gep(builder, plane, (block, STREAM_STEPS * STEP_BYTES[kind]))


def _dequantize(builder: Any, kind: Any, qweight: Any, vector: int) -> Any:
    if _BITS[kind] == 4:
        pairs = builder.zext(emit_load(builder, gep(builder, qweight, (vector // 2, LANES)), _BYTES), IR_INTS)
        halves = builder.lshr(pairs, IR_INTS(4)) if vector % 2 else builder.and_(pairs, IR_INTS(15))
        return builder.sitofp(halves, IR_FLOATS) if kind == INT4 else _from_e2m1(builder, halves)
    address = gep(builder, qweight, (vector, STEP_BYTES[kind] // VECTORS))
    if kind == BFLOAT16:
        halves = builder.zext(emit_load(builder, address, ir.VectorType(ir.IntType(16), LANES)), IR_INTS)
        return builder.bitcast(builder.shl(halves, IR_INTS(16)), IR_FLOATS)
    if kind not in (INT8, FP8):
        return emit_load_floats(builder, kind, address)
    signed = builder.sext(emit_load(builder, address, _BYTES), IR_INTS)
    if kind == INT8:
        return builder.sitofp(signed, IR_FLOATS)
    # E4M3's fields, shifted to their float32 positions, give its value except for the exponent's different bias.
    fields = builder.and_(builder.shl(signed, IR_INTS(20)), IR_INTS(0x87F00000 - (1 << 32)))
    return builder.fmul(builder.bitcast(fields, IR_FLOATS), IR_FLOATS(2.0**120))


def _from_e2m1(builder: Any, codes: Any) -> Any:
    """Without denormal numbers, on which CPUs are slow."""
    # Read as normal numbers, the two smallest sizes come out as 0.5 and 0.75. `2x - 1` is lower only for those two.
    fields = builder.shl(builder.and_(codes, IR_INTS(7)), IR_INTS(22))
    normal = builder.bitcast(builder.add(fields, IR_INTS(0x3F000000)), IR_FLOATS)
    small = emit_fma(builder, normal, IR_FLOATS(2.0), IR_FLOATS(-1.0))
    size = builder.bitcast(builder.select(builder.fcmp_ordered("<", small, normal), small, normal), IR_INTS)
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(codes, IR_INTS(8)), IR_INTS(28))), IR_FLOATS)


def _block_scale(builder: Any, kind: Any, block_scales: Any, vector: int) -> Any:
    if kind == NVFP4:
        return _dequantize(builder, FP8, block_scales, vector)
    exponents = builder.zext(emit_load(builder, gep(builder, block_scales, (vector, LANES)), _BYTES), IR_INTS)
    return builder.bitcast(builder.shl(exponents, IR_INTS(23)), IR_FLOATS)


def _add_to(builder: Any, sums: Any, row: int, vector: int, value: Any, factor: Any) -> None:
    target = gep(builder, sums, (row, COLUMNS), (vector, LANES))
    emit_store(builder, target, emit_fma(builder, value, factor, emit_load(builder, target, IR_FLOATS)))


def _emit_floats(
    builder: Any, kind: Any, height: int, sums: Any, x: Any, span: tuple[Any, ...], panel: tuple[Any, ...]
) -> None:
    width, first, last, scales, zeros = span
    totals = [[cgutils.alloca_once_value(builder, IR_FLOATS(None)) for _ in range(VECTORS)] for _ in range(height)]
    zeros = builder.inttoptr(zeros, cgutils.voidptr_t)
    zero_points = [
        builder.uitofp(emit_load(builder, gep(builder, zeros, (vector, LANES)), _BYTES), IR_FLOATS)
        for vector in range(VECTORS * (kind == INT4))
    ]
    with cgutils.for_range_slice(builder, first, last, _word(STEPS)) as (start, _):
        block, count = builder.udiv(start, _word(STEPS)), builder.sub(last, start)
        with rolled_range(builder, call(builder, "llvm.smin.i64", _word, count, _word(STEPS))) as step:
            qweight = _step_address(builder, kind, panel, height, block, step)
            weights = [_dequantize(builder, kind, qweight, vector) for vector in range(VECTORS)]
            weights = list(map(builder.fsub, weights, zero_points)) or weights
            for row in range(height):
                factor = emit_broadcast(builder, builder.load(gep(builder, x, (row, width), (start, 1), (step, 1))))
                for weight, total in zip(weights, totals[row], strict=True):
                    builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
    for vector in range(VECTORS):
        scale = emit_load(builder, gep(builder, scales, (vector, LANES)), IR_FLOATS)
        if kind in FP4:
            scale = builder.fmul(scale, _block_scale(builder, kind, zeros, vector))
        for row in range(height):
            _add_to(builder, sums, row, vector, builder.load(totals[row][vector]), scale)


def _emit_pairs(builder: Any, height: int, sums: Any, x: Any, span: tuple[Any, ...], panel: tuple[Any, ...]) -> None:
    width, first, last, scales, _ = span
    totals = [[cgutils.alloca_once_value(builder, IR_INTS(None)) for _ in range(VECTORS)] for _ in range(height)]
    pairs, halves = ir.VectorType(_byte, 2 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)

    def multiply(block: Any, step: Any, prefetch: bool) -> None:
        qweight = _step_address(builder, PAIRS, panel, height, block, step, prefetch)
        weights = [emit_load(builder, gep(builder, qweight, (i, 2 * LANES)), pairs) for i in range(VECTORS)]
        weights = [builder.sext(each, halves) for each in weights]
        for row in range(height):
            word = emit_load(builder, gep(builder, x, (row, width), (block, STEPS), (step, 1)), _int)
            pair = builder.bitcast(emit_broadcast(builder, word), halves)
            for weight, total in zip(weights, totals[row], strict=True):
                product = call(builder, "llvm.x86.avx2.pmadd.wd", IR_INTS, weight, pair)
                builder.store(builder.add(builder.load(total), product), total)

    with cgutils.for_range_slice(builder, first, last, _word(2 * STEPS)) as (start, _):
        block = builder.udiv(start, _word(2 * STEPS))
        if height <= _UNROLLED_ROWS:
            for step in range(STEPS):
                multiply(block, step, PLANES > 1 or step % 2 == 0)
        else:
            with rolled_range(builder, _word(STEPS)) as step:
                multiply(block, step, True)
    from_end = builder.add(builder.udiv(first, _word(PAIR_GROUP)), _word(1))
    for row in range(height):
        own = emit_broadcast(builder, builder.load(gep(builder, x, (row + 1, width), (from_end, -1))))
        for vector, total in enumerate(totals[row]):
            scale = builder.fmul(own, emit_load(builder, gep(builder, scales, (vector, LANES)), IR_FLOATS))
            _add_to(builder, sums, row, vector, builder.sitofp(builder.load(total), IR_FLOATS), scale)


def _emit_vnni(builder: Any, height: int, sums: Any, x: Any, span: tuple[Any, ...], panel: tuple[Any, ...]) -> None:
    """For a matrix of one group, whose scales are applied once at the end."""
    width, _, last, scales, _ = span
    totals = [[cgutils.alloca_once(builder, IR_INTS) for _ in range(VECTORS)] for _ in range(height)]
    with rolled_range(builder, builder.udiv(builder.add(last, _word(BLOCK_INPUTS - 1)), _word(BLOCK_INPUTS))) as block:

        def read(row: int, index: Any, kind: Any) -> Any:
            address = gep(builder, x, (row, width), (block, BLOCK_WORDS), (index, 1))
            return emit_broadcast(builder, emit_load(builder, address, kind))

        for row in range(height):
            for total in totals[row]:
                builder.store(read(row, STEPS + 1, _int), total)  # cancels the 128 that was added to each weight
        with rolled_range(builder, _word(STEPS)) as step:
            qweight = _step_address(builder, VNNI, panel, height, block, step)
            weights = [emit_load(builder, gep(builder, qweight, (i, 4 * LANES)), IR_INTS) for i in range(VECTORS)]
            for row in range(height):
                quad = read(row, step, _int)
                for weight, total in zip(weights, totals[row], strict=True):
                    builder.store(_dot_bytes(builder, builder.load(total), weight, quad), total)
        for row in range(height):
            scale = read(row, STEPS, ir.FloatType())
            for vector, total in enumerate(totals[row]):
                _add_to(builder, sums, row, vector, builder.sitofp(builder.load(total), IR_FLOATS), scale)
    for vector in range(VECTORS):
        scale = emit_load(builder, gep(builder, scales, (vector, LANES)), IR_FLOATS)
        for row in range(height):
            target = gep(builder, sums, (row, COLUMNS), (vector, LANES))
            emit_store(builder, target, builder.fmul(emit_load(builder, target, IR_FLOATS), scale))


def _dot_bytes(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", IR_INTS, total, unsigned, signed)


@instruction(types.void, FLOAT32, WORD, FLOAT32, None, None)
def add_group(builder: Any, sums: Any, rows: Any, x: Any, span: Any, panel: Any) -> None:
    """`sums[rows, COLUMNS] += x[rows, first:last] @ (qweight[first:last] - zeros) * scales`.

    `span` is `(x's width, first, last, scales, the address of the zeros)`. `panel` is `(qweight, start, step_stride,
    ahead, pace)`: the panel begins `start` bytes after `qweight`. Prefetching begins `ahead` bytes further on, and
    advances by `pace` bytes for each block. For FP4 a group is one of its blocks, and has its scale's byte in place of
    a zero.
    """
    kind = panel[0][0]
    span, panel = (tuple(cgutils.unpack_tuple(builder, values)) for _, values in (span, panel))
    for height in each_height(builder, rows, ROWS):
        if kind == VNNI:
            _emit_vnni(builder, height, sums, x, span, panel)
        elif kind == PAIRS:
            _emit_pairs(builder, height, sums, x, span, panel)
        else:
            _emit_floats(builder, kind, height, sums, x, span, panel)


def _storing(bits: int) -> Any:
    """Writes a block's `index`th vector of rounded values as integers of that size. NaN becomes 0."""
    kind = ir.VectorType(ir.IntType(bits), LANES)

    def store_integers(builder: Any, block: Any, index: Any, vector: Any) -> None:
        numbers = builder.select(builder.fcmp_ordered("ord", vector, vector), vector, IR_FLOATS(None))
        target = gep(builder, builder.bitcast(block, kind.as_pointer()), (index, 1))
        builder.store(builder.trunc(builder.fptosi(numbers, IR_INTS), kind), target, align=1)

    return instruction(types.void, FLOAT32, WORD, VECTOR)(store_integers)


store_int8, store_int16 = _storing(8), _storing(16)


@instruction(types.void, FLOAT32, types.float32)
def store_int32(builder: Any, address: Any, value: Any) -> None:
    """Write an int32. NaN becomes 0."""
    whole = call(builder, "llvm.fptosi.sat.i32.f32", _int, value)
    builder.store(whole, builder.bitcast(address, _int.as_pointer()))
