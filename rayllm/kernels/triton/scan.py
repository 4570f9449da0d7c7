# mypy: allow-untyped-decorators
"""The recurrence of the gated delta rule and of Mamba-2, as `kernels/recurrent.py` defines it.

The rows of a head's matrix do not depend on each other, so a program holds a few of them in registers, in float32.
"""

import triton
import triton.language as tl

from rayllm.kernels.triton.state_pages import find_state, locate

_BY_STEP = ["query_starts", "context_lens", "rows", "positions", "blocks", "dt", "beta", "sequences"]


@triton.jit
def _rates(
    dt: tl.tensor,
    beta: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's decay, as a logarithm, and the strength of its update. A masked token changes nothing."""
    x = tl.load(dt + offsets, mask, 0.0).to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))  # softplus. The logarithm would round away a small step, which the series keeps
    step = tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    step = tl.where(mask, tl.where(step < LOW, LOW, tl.where(step > HIGH, HIGH, step)), 0.0)
    if beta is None:
        strength = step
    else:
        strength = tl.where(mask, tl.sigmoid(tl.load(beta + offsets, mask, 0.0).to(tl.float32)), 0.0)
    return -rate * step, strength


@triton.jit
def _locate_rows(
    pages: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    KEY_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Pointers to some rows of the matrices. In every published model, a row lies within one page."""
    if PAGE % KEY_SIZE == 0:
        # Counted in rows: after `locate`, Triton 3.7 cannot see that a row is aligned, and moves 4 bytes at a time.
        ROWS: tl.constexpr = PAGE // KEY_SIZE
        pointers = pages + (tl.load(table + rows // ROWS, mask, 0).to(tl.int64) * ROWS + rows % ROWS) * KEY_SIZE + dims
    else:
        pointers = locate(pages, table, rows * KEY_SIZE + dims, mask & (dims < KEY_SIZE), PAGE)
    return pointers


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In the type of `left`, with sums in float32."""
    return tl.dot(left, right.to(left.dtype), input_precision="ieee")


@triton.jit(do_not_specialize=_BY_STEP)
def scan_token(
    out: tl.tensor,  # [tokens, VALUES * VALUE_SIZE] float32
    mixed: tl.tensor,  # [tokens, CHANNELS], from the convolution
    dt: tl.tensor,
    beta: tl.tensor,  # None for Mamba-2
    rates: tl.tensor,
    dt_bias: tl.tensor,
    skips: tl.tensor,  # None for the delta rule
    pages: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    STRIDE: tl.constexpr,  # of dt and beta
    CHANNELS: tl.constexpr,
    QUERIES_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    VALUES: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For sequences with one token. The grid is `(tiles of rows, VALUES, sequences)`."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    token = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return
    start, source, working, checkpoint, due = find_state(rows, positions, context_lens, sequence, 1, PAGES)
    own, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    columns, key_columns = head * VALUE_SIZE + own, head // SHARERS * KEY_SIZE + dims
    held, real = own < VALUE_SIZE, (own < VALUE_SIZE) & (dims < KEY_SIZE)
    stored = own < tl.where(start > 0, VALUE_SIZE, 0)
    pointers = _locate_rows(pages, blocks + source, columns, dims, stored, KEY_SIZE, PAGE)
    matrix = tl.load(pointers, stored & real, 0.0)
    token = token.to(tl.int64)
    mixed += token * CHANNELS
    query = tl.load(mixed + QUERIES_AT + key_columns, dims < KEY_SIZE, 0.0).to(tl.float32)
    key = tl.load(mixed + KEYS_AT + key_columns, dims < KEY_SIZE, 0.0).to(tl.float32)
    value = tl.load(mixed + VALUES_AT + columns, held, 0.0).to(tl.float32)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    decay, strength = _rates(dt, beta, rate, bias, token * STRIDE + head, token >= 0, LOW, HIGH)
    matrix *= tl.exp(decay)
    if beta is None:
        matrix += strength * value * key
        result = tl.sum(matrix * query, 1, keep_dims=True) + tl.load(skips + head) * value
    else:
        key *= _inverse_length(key)
        matrix += strength * (value - tl.sum(matrix * key, 1, keep_dims=True)) * key
        result = tl.sum(matrix * query, 1, keep_dims=True) * _inverse_length(query) * KEY_SIZE**-0.5
    tl.store(out + token * (VALUES * VALUE_SIZE) + columns, result, held)
    tl.debug_barrier()  # in a small tile, several threads read the value that one writes
    if working >= 0:
        tl.store(_locate_rows(pages, blocks + working, columns, dims, held, KEY_SIZE, PAGE), matrix, real)
    if due > 0:
        tl.store(_locate_rows(pages, blocks + checkpoint, columns, dims, held, KEY_SIZE, PAGE), matrix, real)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus the part of `lower` below its diagonal, which has `2 ** LEVELS` rows.

    Each level joins pairs of inverted diagonal blocks. The powers in a Neumann series would be as few products, but
    when keys repeat they grow into the thousands and must cancel.
    """
    row, column = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row == column + 1) & (row % 2 == 1), -lower, 0.0))
    for level in range(1, LEVELS):
        joining = tl.where((row > column) & ((row ^ column) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=_BY_STEP)
def scan_chunks(
    out: tl.tensor,
    mixed: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    skips: tl.tensor,
    pages: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    VALUES: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For sequences with several tokens, `2 ** LEVELS` at a time. The grid is `(tiles of rows, VALUES, any)`."""
    head = tl.program_id(1)
    own, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :], tl.arange(0, PADDED)
    columns, key_columns = head * VALUE_SIZE + own, head // SHARERS * KEY_SIZE + dims[None, :]
    held, real = own < VALUE_SIZE, (own < VALUE_SIZE) & (dims[:, None] < KEY_SIZE)
    width: tl.constexpr = VALUES * VALUE_SIZE
    rate, bias, lanes = tl.load(rates + head), tl.load(dt_bias + head), tl.arange(0, 1 << LEVELS)
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        first = tl.load(query_starts + sequence)
        count = tl.load(query_starts + sequence + 1) - first
        if count > 1:
            start, source, working, checkpoint, due = find_state(rows, positions, context_lens, sequence, count, PAGES)
            stored = own < tl.where(start > 0, VALUE_SIZE, 0)
            pointers = _locate_rows(pages, blocks + source, columns, dims[:, None], stored, KEY_SIZE, PAGE)
            matrix = tl.load(pointers, stored & real, 0.0)  # transposed
            for part in range(tl.where(due > 0, 0, 1), 2):  # up to the checkpoint, and from there to the end
                end = tl.where(part == 0, due, count)
                for begin in range(part * due, end, 1 << LEVELS):
                    token, live = (first + begin).to(tl.int64), begin + lanes < end
                    decay, strength = _rates(
                        dt, beta, rate, bias, token * STRIDE + head + lanes * STRIDE, live, LOW, HIGH
                    )
                    totals, whole = tl.cumsum(decay, 0), tl.sum(decay, 0)
                    kept, causal = tl.exp(totals)[:, None], lanes[:, None] >= lanes[None, :]
                    between = tl.exp(tl.where(causal, totals[:, None] - totals[None, :], -float("inf")))
                    at = mixed + token * CHANNELS + lanes[:, None] * CHANNELS
                    key_mask, value_mask = live[:, None] & (dims[None, :] < KEY_SIZE), live[:, None] & held
                    key = tl.load(at + KEYS_AT + key_columns, key_mask, 0.0)
                    value = tl.load(at + VALUES_AT + columns, value_mask, 0.0).to(tl.float32)
                    if beta is None:
                        update = strength[:, None] * value
                    else:
                        key = (key * _inverse_length(key)).to(key.dtype)
                        inverse = _invert(strength[:, None] * between * _dot(key, tl.trans(key)), LEVELS, PRECISION)
                        errors = strength[:, None] * (value - kept * _dot(key, matrix))
                        update = tl.dot(inverse, errors, input_precision=PRECISION)
                    query = tl.load(at + QUERIES_AT + key_columns, key_mask, 0.0)
                    scores = between * _dot(query, tl.trans(key))
                    result = kept * _dot(query, matrix) + _dot(scores.to(key.dtype), update)
                    if beta is None:
                        result += tl.load(skips + head) * value
                    else:
                        result *= _inverse_length(query) * KEY_SIZE**-0.5
                    tl.store(out + token * width + (lanes[:, None] * width + columns), result, value_mask)
                    matrix = matrix * tl.exp(whole) + _dot(tl.trans(key), update * tl.exp(whole - totals)[:, None])
                target = tl.where(part == 0, checkpoint, working)
                if target >= 0:
                    written = _locate_rows(pages, blocks + target, columns, dims[:, None], held, KEY_SIZE, PAGE)
                    tl.store(written, matrix, real)
