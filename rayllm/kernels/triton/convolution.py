# mypy: allow-untyped-decorators
"""A recurrent layer's causal convolution and SiLU. The inputs before a step's first token are part of the state."""

import triton
import triton.language as tl

from rayllm.kernels.triton.state_pages import find_state, locate


@triton.jit
def _inputs(
    x: tl.tensor,  # at the sequence's first token
    pages: tl.tensor,
    source: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,  # a column, counted from the sequence's first in this step; those below 0 are in the state
    channels: tl.tensor,  # a row
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    OFFSET: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    new = tl.load(x + tokens.to(tl.int64) * STRIDE + channels, mask & (tokens >= 0), 0.0).to(tl.float32)
    index = OFFSET + (tokens + TAPS - 1) * CHANNELS + channels
    mask &= (tokens < 0) & (start + tokens >= 0)
    return new + tl.load(locate(pages, source, index, mask, PAGE), mask, 0.0)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "rows", "positions", "blocks", "sequences"])
def convolve(
    out: tl.tensor,  # [tokens, CHANNELS]
    x: tl.tensor,
    weights: tl.tensor,  # [TAPS, CHANNELS]
    bias: tl.tensor,
    pages: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,  # TAPS - 1, padded
    OFFSET: tl.constexpr,  # of the last inputs, in a state
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    TOKENS: tl.constexpr,  # at least TAPS - 1, so that only a sequence's first tile touches its state
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is `(tokens // TOKENS + sequences, tiles of channels)`.

    The tiles of sequence `i` are the programs from `query_starts[i] // TOKENS + i` on, which leaves room for them all.
    """
    sequence, after = tl.zeros((), tl.int32), sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tl.program_id(0)
        sequence, after = tl.where(reached, middle, sequence), tl.where(reached, after, middle)
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    begin = (tl.program_id(0) - first // TOKENS - sequence) * TOKENS
    if begin >= count:
        return
    start, source, working, checkpoint, due = find_state(rows, positions, context_lens, sequence, count, PAGES)
    x += first.to(tl.int64) * STRIDE
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tokens, real = begin + tl.arange(0, TOKENS)[:, None], channels < CHANNELS
    mask = real & (tokens < count)
    mixed = tl.zeros((TOKENS, COLUMNS), tl.float32) + tl.load(bias + channels, real, 0.0)
    for tap in range(TAPS):
        mixed += tl.load(weights + tap * CHANNELS + channels, real, 0.0) * _inputs(
            x, pages, blocks + source, start, tokens + tap + 1 - TAPS, channels, mask,
            STRIDE, CHANNELS, TAPS, OFFSET, PAGE,
        )  # fmt: skip
    tl.store(out + (first + tokens).to(tl.int64) * CHANNELS + channels, mixed * tl.sigmoid(mixed), mask)
    if begin == 0:
        kept = tl.arange(0, KEPT)[:, None]
        index, whole = OFFSET + kept * CHANNELS + channels, real & (kept < TAPS - 1)
        if due > 0:
            at_checkpoint = _inputs(
                x, pages, blocks + source, start, due + kept + 1 - TAPS, channels, whole,
                STRIDE, CHANNELS, TAPS, OFFSET, PAGE,
            )  # fmt: skip
            tl.store(locate(pages, blocks + checkpoint, index, whole, PAGE), at_checkpoint, whole)
        at_end = _inputs(
            x, pages, blocks + source, start, count + kept + 1 - TAPS, channels, whole,
            STRIDE, CHANNELS, TAPS, OFFSET, PAGE,
        )  # fmt: skip
        tl.debug_barrier()  # the source is mostly the working state, where one thread writes what another reads
        if working >= 0:
            tl.store(locate(pages, blocks + working, index, whole, PAGE), at_end, whole)
