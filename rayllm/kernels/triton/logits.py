# mypy: allow-untyped-decorators
"""The sampler's first half: masks, biases and penalties. `sampling.py` launches these."""

import numpy as np
import triton
import triton.language as tl

from rayllm.kernels.sampling import LARGEST_LOGIT, SPLITMIX

# The sampling parameters of each row of logits. Every field is one 32-bit word. `slot` is its row of `marks`, or -1.
_INTEGERS = ["key_low", "key_high", "top_k", "mask", "slot", "history", "prompt_len", "length", "bias_from", "bias_to"]
_INTEGERS += ["min_len", "stop_biases"]
_FLOATS = ["inv_temp", "top_p", "cutoff", "presence_penalty", "frequency_penalty", "repetition_penalty"]
ROW = np.dtype([*((name, np.int32) for name in _INTEGERS), *((name, np.float32) for name in _FLOATS)])

WORDS = tl.constexpr(ROW.itemsize // 4)
KEY_LOW, KEY_HIGH, TOP_K, MASK, SLOT, HISTORY, PROMPT_LEN, LENGTH, BIAS_FROM, BIAS_TO = map(tl.constexpr, range(10))
MIN_LEN, STOP_BIASES, INV_TEMP, TOP_P, CUTOFF, PRESENCE, FREQUENCY, REPETITION = map(tl.constexpr, range(10, 18))
_INCREMENT, _FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, SPLITMIX)
_LARGEST = tl.constexpr(LARGEST_LOGIT)


@triton.jit
def read_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def apply_lengths(rows: tl.tensor, lengths: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> None:
    """Finish what depends on a row's length, which only the device may know. `length` was 1 if it has penalties."""
    indices = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row, real = rows + indices * WORDS, indices < count
    length = tl.load(lengths + indices, real, 0)
    low, high = tl.load(row + KEY_LOW, real, 0), tl.load(row + KEY_HIGH, real, 0)
    key = high.to(tl.uint64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.uint64)
    key = (key ^ length.to(tl.uint64)) + _INCREMENT
    key = (key ^ (key >> 30)) * _FIRST_MIXER
    key = (key ^ (key >> 27)) * _SECOND_MIXER
    key ^= key >> 31
    penalised, bias_to = tl.load(row + LENGTH, real, 0), tl.load(row + BIAS_TO, real, 0)
    lifted = tl.load(row + STOP_BIASES, real & (length >= tl.load(row + MIN_LEN, real, 0)), 0)
    tl.debug_barrier()  # every warp has read the old words
    tl.store(row + KEY_LOW, key.to(tl.int32), real)
    tl.store(row + KEY_HIGH, (key >> 32).to(tl.int32), real)
    tl.store(row + LENGTH, penalised * length, real)
    tl.store(row + BIAS_TO, bias_to - lifted, real)


@triton.jit(do_not_specialize=["history_width"])
def scatter(
    marks: tl.tensor,  # [rows with biases or penalties, WIDTH] int32, zeroed
    biases: tl.tensor,  # the same shape in float32, zeroed
    rows: tl.tensor,
    history: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    history_width: tl.tensor,
    REAL: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Scatter a row's biases and history over the vocabulary. A mark is twice the output count, plus 1 if seen."""
    row = rows + tl.program_id(0) * WORDS
    slot = tl.load(row + SLOT).to(tl.int64)
    if slot < 0:
        return
    bias_to = tl.load(row + BIAS_TO)
    for first in range(tl.load(row + BIAS_FROM), bias_to, LANES):
        entries = first + tl.arange(0, LANES)
        biased = tl.load(bias_ids + entries, entries < bias_to, -1)
        values = tl.load(bias_values + entries, entries < bias_to, 0.0)
        tl.atomic_add(biases + slot * WIDTH + biased, values, (biased >= 0) & (biased < REAL), sem="relaxed")
    length, prompt_len = tl.load(row + LENGTH), tl.load(row + PROMPT_LEN)
    tokens = history + tl.load(row + HISTORY).to(tl.int64) * history_width
    for start in range(0, length, LANES):
        positions = start + tl.arange(0, LANES)
        ids = tl.load(tokens + positions, positions < length, REAL)
        tl.atomic_or(marks + slot * WIDTH + ids, 1, ids < REAL, sem="relaxed")
        tl.atomic_add(marks + slot * WIDTH + ids, 2, (ids < REAL) & (positions >= prompt_len), sem="relaxed")


@triton.jit(do_not_specialize=["mask_width"])
def adjust(
    adjusted: tl.tensor,  # [rows, chunks * CHUNK] float32, -inf beyond the real tokens
    maxima: tl.tensor,  # [rows, chunks] float32: each chunk's maximum, or +inf if a logit in it was not finite
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    marks: tl.tensor,
    biases: tl.tensor,
    mask_width: tl.tensor,
    VOCAB: tl.constexpr,
    REAL: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The grid is `(rows, CHUNKS)`."""
    index = tl.program_id(0).to(tl.int64)
    row = rows + index * WORDS
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    raw = tl.load(logits + index * VOCAB + ids, ids < VOCAB, 0.0).to(tl.float32)
    x = tl.where(ids < REAL, raw, float("-inf"))
    mask = tl.load(row + MASK).to(tl.int64)
    if mask >= 0:
        words = tl.load(masks + mask * mask_width + (ids >> 5), ids < REAL, 0)
        x = tl.where((words >> (ids & 31)) & 1 != 0, x, float("-inf"))
    slot = tl.load(row + SLOT).to(tl.int64)
    if slot >= 0:
        x += tl.load(biases + slot * (CHUNKS * CHUNK) + ids)
        mark = tl.load(marks + slot * (CHUNKS * CHUNK) + ids)
        repetition = read_float(row + REPETITION)
        changed = tl.minimum(tl.maximum(tl.where(x > 0, x / repetition, x * repetition), -_LARGEST), _LARGEST)
        uses = (mark >> 1).to(tl.float32)
        changed -= read_float(row + FREQUENCY) * uses + read_float(row + PRESENCE) * tl.minimum(uses, 1.0)
        x = tl.where((mark != 0) & (x > float("-inf")), changed, x)
    tl.store(adjusted + index * (CHUNKS * CHUNK) + ids, x)
    maximum = tl.max(tl.where(tl.abs(raw) < float("inf"), x, float("inf")), 0)
    tl.store(maxima + index * CHUNKS + tl.program_id(1), maximum)
