# mypy: allow-untyped-decorators
"""The sampler of `rayllm.kernels.sampling` for GPUs: the same noise, no sorting, and no waiting for the device.

A row's vocabulary is cut into chunks that run in parallel, so that one row can use many multiprocessors. Only the
search for a top_k or top_p cutoff takes a whole row in one program.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.sampling import BELOW_ONE, MIXERS, NOT_FINITE, RULED_OUT, SETTINGS, Draws, Sampler, noise_keys
from rayllm.kernels.transfer import upload
from rayllm.kernels.triton.logits import (
    CUTOFF,
    INV_TEMP,
    KEY_HIGH,
    KEY_LOW,
    ROW,
    TOP_K,
    TOP_P,
    WORDS,
    adjust,
    apply_lengths,
    read_float,
    scatter,
)
from rayllm.kernels.triton.tiles import options

_CHUNK = 2048
_SWEEP = 8192  # values that the search has in flight, since one program must hide the memory's latency alone
_NEGLIGIBLE = -40.0  # the noise lies between -2.9 and 22.9, so a token below this is never sampled and adds to no sum

_BELOW_ONE, _NOT_FINITE, _RULED_OUT = map(tl.constexpr, (BELOW_ONE, NOT_FINITE, RULED_OUT))
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, MIXERS)


@triton.jit
def _row_max(maxima: tl.tensor, CHUNKS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, PADDED)
    return tl.max(tl.load(maxima + chunks, chunks < CHUNKS, float("-inf")), 0)


@triton.jit
def _mass_above(
    x: tl.tensor,
    best: tl.tensor,
    inv_temp: tl.tensor,
    bound: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the values from `bound` up, the least of them, and the greatest of the rest."""
    mass = tl.zeros([SWEEP], tl.float32)
    least = tl.full([SWEEP], float("inf"), tl.float32)
    greatest = tl.full([SWEEP], float("-inf"), tl.float32)
    for start in range(0, WIDTH, SWEEP):
        ids = start + tl.arange(0, SWEEP)
        values = (tl.load(x + ids, ids < WIDTH, float("-inf")) - best) * inv_temp
        passes = values >= bound
        if COUNT:
            mass += tl.where(passes, 1.0, 0.0)
        else:
            mass += tl.where(passes, tl.exp(values), 0.0)
        least = tl.minimum(least, tl.where(passes, values, float("inf")))
        greatest = tl.maximum(greatest, tl.where(passes, float("-inf"), values))
    return tl.sum(mass, 0), tl.min(least, 0), tl.max(greatest, 0)


@triton.jit
def _bisect(
    x: tl.tensor,
    best: tl.tensor,
    inv_temp: tl.tensor,
    low: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """The highest value, from `low` up, such that the count or mass of the tokens at or above it reaches `needed`.

    Each pass halves the range and snaps a bound to an actual value, so it ends after about ten.
    """
    high = tl.zeros_like(low)
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        mass, least, greatest = _mass_above(x, best, inv_temp, middle, COUNT, WIDTH, SWEEP)
        low = tl.where(mass >= needed, least, low)
        high = tl.where(mass >= needed, high, greatest)
    return low


@triton.jit
def find_cutoff(
    rows: tl.tensor,
    adjusted: tl.tensor,
    maxima: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    """Raise each row's cutoff from what min_p allows to what top_k and top_p allow."""
    index = tl.program_id(0).to(tl.int64)
    row, x = rows + index * WORDS, adjusted + index * (CHUNKS * CHUNK)
    best = _row_max(maxima + index * CHUNKS, CHUNKS, PADDED)
    inv_temp, cutoff = read_float(row + INV_TEMP), read_float(row + CUTOFF)
    top_k, top_p = tl.load(row + TOP_K), read_float(row + TOP_P)
    if (inv_temp == 0) | (tl.abs(best) == float("inf")) | ((top_k == 0) & (top_p >= 1)):
        return
    if top_k > 0:
        cutoff = _bisect(x, best, inv_temp, cutoff, top_k.to(tl.float32), True, CHUNKS * CHUNK, SWEEP)
    if top_p < 1:
        total, _, _ = _mass_above(x, best, inv_temp, cutoff, False, CHUNKS * CHUNK, SWEEP)
        cutoff = _bisect(x, best, inv_temp, cutoff, top_p * total, False, CHUNKS * CHUNK, SWEEP)
    tl.debug_barrier()  # every warp has read the old cutoff
    tl.store(row + CUTOFF, cutoff.to(tl.int32, bitcast=True))


@triton.jit
def _mix(value: tl.tensor, key: tl.tensor) -> tl.tensor:
    value ^= tl.load(key).to(tl.uint32, bitcast=True)
    value = (value ^ (value >> 16)) * _FIRST_MIXER
    value = (value ^ (value >> 15)) * _SECOND_MIXER
    return value ^ (value >> 16)


@triton.jit
def gumbel_argmax(
    scores: tl.tensor,  # [rows, CHUNKS] float32
    best_ids: tl.tensor,  # [rows, CHUNKS] int32
    rows: tl.tensor,
    adjusted: tl.tensor,
    maxima: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each chunk's token whose value plus noise is highest. The grid is `(rows, CHUNKS)`."""
    index = tl.program_id(0).to(tl.int64)
    row = rows + index * WORDS
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(adjusted + index * (CHUNKS * CHUNK) + ids)
    inv_temp = read_float(row + INV_TEMP)
    if inv_temp > 0:
        x = (x - _row_max(maxima + index * CHUNKS, CHUNKS, PADDED)) * inv_temp
        hashed = _mix(_mix(ids.to(tl.uint32), row + KEY_LOW), row + KEY_HIGH)
        uniform = tl.minimum((hashed.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
        # This is -log1p(-uniform), which Triton lacks: the quotient undoes the rounding of the difference.
        rest = 1.0 - uniform
        exponential = tl.where(rest == 1.0, uniform, tl.log(rest) * (uniform / (rest - 1.0)))
        x = tl.where(x >= read_float(row + CUTOFF), x - tl.log(exponential), float("-inf"))
    score, lane = tl.max(x, 0, return_indices=True)
    tl.store(scores + index * CHUNKS + tl.program_id(1), score)
    tl.store(best_ids + index * CHUNKS + tl.program_id(1), tl.program_id(1) * CHUNK + lane)


@triton.jit
def reduce_chunks(
    tokens: tl.tensor,
    scores: tl.tensor,
    best_ids: tl.tensor,
    maxima: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    first = tl.program_id(0) * CHUNKS
    chunks = tl.arange(0, PADDED)
    chunk = tl.argmax(tl.load(scores + first + chunks, chunks < CHUNKS, float("-inf")), 0)
    token = tl.load(best_ids + first + chunk, chunk < CHUNKS, 0)  # NaN scores could point anywhere
    best = _row_max(maxima + first, CHUNKS, PADDED)
    token = tl.where(best == float("-inf"), _RULED_OUT, token)
    tl.store(tokens + tl.program_id(0), tl.where(best == float("inf"), _NOT_FINITE, token))


class TritonSampler(Sampler):
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return _sample(logits, draws, self.real_tokens)


def _sample(logits: Tensor, draws: Draws, real_tokens: int) -> Tensor:
    (count, vocab), history = logits.shape, draws.history
    chunks = -(-vocab // _CHUNK)
    padded, width = 1 << chunks.bit_length(), chunks * _CHUNK
    table = _pack_parameters(draws)
    words = draws.masks.view(np.int32) if draws.masks.size else np.zeros((1, 1), np.int32)
    if draws.masks.size and 32 * words.shape[1] < real_tokens:
        raise ValueError(f"Masks of {draws.masks.shape[1]} bytes are too short for {real_tokens} tokens.")
    rows, masks, bias_ids, bias_values = upload(
        logits.device, table.view(np.int32), words, draws.bias_ids, draws.bias_values
    )
    apply_lengths[(-(-count // 128),)](rows, draws.lengths, count, 128, **options(4))
    adjusted = logits.new_empty((count, width), dtype=torch.float32)
    maxima, scores = adjusted.new_empty((count, chunks)), adjusted.new_empty((count, chunks))
    best_ids, tokens = rows.new_empty((count, chunks)), rows.new_empty(count)
    marks, biases = best_ids, maxima  # never read; placeholders of the right types
    if scattered := int(table["slot"].max()) + 1:
        marks, biases = rows.new_zeros((scattered, width)), adjusted.new_zeros((scattered, width))
        scatter[(count,)](
            marks, biases, rows, history, bias_ids, bias_values, history.stride(0), real_tokens, width, 1024,
            **options(8),
        )  # fmt: skip
    adjust[count, chunks](
        adjusted, maxima, logits, rows, masks, marks, biases, words.shape[1], vocab, real_tokens, chunks, _CHUNK,
        **options(8),
    )  # fmt: skip
    if table["top_k"].any() or (table["top_p"] < 1).any():
        find_cutoff[(count,)](rows, adjusted, maxima, chunks, padded, _CHUNK, _SWEEP, **options(16))
    gumbel_argmax[count, chunks](scores, best_ids, rows, adjusted, maxima, chunks, padded, _CHUNK, **options(8))
    reduce_chunks[(count,)](tokens, scores, best_ids, maxima, chunks, padded, **options(1))
    return tokens


def _pack_parameters(draws: Draws) -> NDArray[np.void]:
    settings, table = draws.settings, np.zeros(len(draws.settings), ROW)
    for name in {*ROW.names} & {*SETTINGS.names}:  # type: ignore[misc]
        table[name] = settings[name]
    table["key_low"], table["key_high"] = noise_keys(settings).view(np.int32).T
    table["mask"], table["history"] = draws.mask_indices, draws.rows
    table["bias_from"], table["bias_to"] = draws.bias_starts[:-1], draws.bias_starts[1:]
    penalised = (
        (table["repetition_penalty"] != 1) | (table["frequency_penalty"] != 0) | (table["presence_penalty"] != 0)
    )
    table["length"] = penalised
    scattered = penalised | (table["bias_from"] < table["bias_to"])
    table["slot"] = np.where(scattered, scattered.cumsum() - 1, -1)
    with np.errstate(divide="ignore"):
        table["inv_temp"] = np.where(settings["temperature"] > 0, 1 / settings["temperature"], 0)  # 0 is greedy
        table["cutoff"] = np.maximum(np.log(settings["min_p"]), _NEGLIGIBLE)
    return table
