"""The sampler of `rayllm.kernels.sampling` for CPUs. One task does one whole row, so its batch cannot matter."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.cpu import thread_pool
from rayllm.kernels.cpu.jit import LANES, Pointer, Record, compile_task, device
from rayllm.kernels.cpu.memory import count_rows
from rayllm.kernels.cpu.pointers import FLOAT32, INT32, INT64, WORD, int32s_at, record_type, stack_floats
from rayllm.kernels.cpu.vectors import (
    LOG2_E,
    broadcast,
    exp2,
    if_less,
    keep_lanes,
    lane_max,
    lane_sum,
    larger,
    load,
    load_first,
    store,
)
from rayllm.kernels.sampling import (
    BELOW_ONE,
    LARGEST_LOGIT,
    MIXERS,
    NOT_FINITE,
    RULED_OUT,
    SETTINGS,
    Draws,
    Sampler,
    Scores,
    noise_keys,
)

# Gumbel noise lies between -2.9 and 22.9. So the sampled token's score is above the first of these, and a token below
# the second can neither be sampled nor add to a float32 sum of probabilities.
_LOWEST_SCORE = -3.0
_NEGLIGIBLE = -40.0

_SETTINGS_BYTES = SETTINGS.itemsize
_settings_at = record_type(SETTINGS)[1]


@device
def _load_row(logits: Pointer, i: int, count: int) -> Any:
    return keep_lanes(load_first(logits + i, count - i), 0, min(LANES, count - i), -math.inf)


@device
def _maximum(x: Pointer, count: int) -> Any:
    best = broadcast(-math.inf)
    for i in range(0, count, LANES):
        best = larger(_load_row(x, i, count), best)
    return lane_max(best)


@device
def _is_finite(logits: Pointer, count: int) -> bool:
    zeros = broadcast(0)
    for i in range(0, count, LANES):
        zeros += load_first(logits + i, count - i) * 0
    return bool(lane_sum(zeros) == 0)


@device
def _penalise(x: Pointer, marks: Pointer, count: int, history: Pointer, length: int, settings: Record) -> None:
    """Only the history's tokens are touched. A token's mark is 1 plus its count in the output."""
    for position in range(length):
        if history[position] < count:
            marks[history[position]] = 1
    for position in range(settings.prompt_len, length):
        if history[position] < count:
            marks[history[position]] += 1
    for position in range(length):
        token = history[position]
        if token < count and marks[token] and x[token] > -math.inf:
            uses, value = marks[token] - np.float32(1), x[token]
            value = value / settings.repetition_penalty if value > 0 else value * settings.repetition_penalty
            value = min(max(value, np.float32(-LARGEST_LOGIT)), np.float32(LARGEST_LOGIT))
            x[token] = value - (settings.frequency_penalty * uses + settings.presence_penalty * np.float32(uses > 0))
            marks[token] = 0


@device
def _bisect(x: Pointer, weights: Pointer, count: int, cutoff: Any, needed: float) -> Any:
    """The highest value, from `cutoff` up, such that the `weights` of the tokens at or above it sum to `needed`.

    It bisects the range of values and snaps each bound to an actual value: about ten passes, and no sorting.
    """
    low, high = np.float32(cutoff), np.float32(0)
    while low < high:
        middle = (low + high) * np.float32(0.5)
        if middle >= high:
            middle = low
        weight, below, negated_above = broadcast(0), broadcast(-math.inf), broadcast(-math.inf)
        for i in range(0, count, LANES):
            values = load(x + i)
            weight += if_less(middle, values, load(weights + i), 0)
            below = larger(if_less(middle, values, -math.inf, values), below)
            negated_above = larger(if_less(middle, values, 0 - values, -math.inf), negated_above)
        if lane_sum(weight) >= needed:
            low = -lane_max(negated_above)
        else:
            high = lane_max(below)
    return low


@device
def _find_cutoff(x: Pointer, weights: Pointer, count: int, settings: Record) -> Any:
    """The lowest value that passes min_p, top_k and top_p."""
    cutoff = np.float32(max(np.log(settings.min_p), _NEGLIGIBLE))
    if settings.top_k:
        for i in range(0, count, LANES):
            store(weights + i, 1)
        cutoff = _bisect(x, weights, count, cutoff, np.float32(settings.top_k))
    if settings.top_p < 1:
        total = broadcast(0)
        for i in range(0, count, LANES):
            weight = if_less(load(x + i), cutoff, 0, exp2(load(x + i) * LOG2_E))
            store(weights + i, weight)
            total += weight
        cutoff = _bisect(x, weights, count, cutoff, settings.top_p * lane_sum(total))
    return cutoff


@device
def _mix(value: Any, key: Any) -> Any:
    value = np.uint32(value ^ key)
    value = np.uint32(np.uint32(value ^ (value >> np.uint32(16))) * np.uint32(MIXERS[0]))
    value = np.uint32(np.uint32(value ^ (value >> np.uint32(15))) * np.uint32(MIXERS[1]))
    return np.uint32(value ^ (value >> np.uint32(16)))


@device
def _gumbel_argmax(x: Pointer, uniforms: Pointer, count: int, cutoff: Any, key: Pointer) -> int:
    """The token, at or above `cutoff`, whose value plus noise is highest."""
    first, second = np.uint32(key[0]), np.uint32(key[1])
    for token in range(count):
        hashed = np.float32(_mix(_mix(np.uint32(token), first), second))
        uniforms[token] = (hashed + np.float32(0.5)) * np.float32(2.0**-32)
    sampled, best = 0, np.float32(_LOWEST_SCORE)
    for i in range(0, count, LANES):
        # The noise is at most -log(uniform), which rules out nearly every token without taking a logarithm.
        bound = if_less(load(x + i), cutoff, 0, exp2((load(x + i) - best) * LOG2_E) * 1.001)
        if lane_max(bound - load(uniforms + i)) > 0:
            for token in range(i, i + LANES):
                score = x[token] - np.log(-np.log1p(-min(uniforms[token], np.float32(BELOW_ONE))))
                if x[token] >= cutoff and score > best:
                    sampled, best = token, score
    return sampled


@device
def _choose(x: Pointer, scratch: Pointer, count: int, settings: Record, key: Pointer) -> int:
    best = _maximum(x, count)
    if best == -math.inf:
        return RULED_OUT
    if settings.temperature == 0:
        token = 0
        while lane_max(load(x + token)) < best:
            token += LANES
        while x[token] < best:
            token += 1
        return token
    for i in range(0, count, LANES):
        store(x + i, (load(x + i) - best) / settings.temperature)
    sampled: int = _gumbel_argmax(x, scratch, count, _find_cutoff(x, scratch, count, settings), key)
    return sampled


def _sample(
    row: int,
    logits: Pointer,
    vocab: int,
    real: int,
    all_settings: int,
    keys: Pointer,
    histories: Pointer,
    lengths: Pointer,
    bias_starts: Pointer,
    bias_ids: Pointer,
    bias_values: Pointer,
    masks: Pointer,
    tokens: Pointer,
) -> None:
    own, settings = logits + row * vocab, _settings_at(all_settings + row * _SETTINGS_BYTES)
    count = real + -real % LANES
    x, scratch = stack_floats(count), stack_floats(count)
    for i in range(0, count, LANES):
        store(x + i, _load_row(own, i, real))
    if masks[row]:
        words = int32s_at(masks[row])
        for token in range(real):
            x[token] = x[token] if words[token >> 5] >> (token & 31) & 1 else -math.inf
    for bias in range(
        bias_starts[row], bias_starts[row + 1] - settings.stop_biases * (lengths[row] >= settings.min_len)
    ):
        if 0 <= bias_ids[bias] < real:
            x[bias_ids[bias]] += bias_values[bias]
    if settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty:
        _penalise(x, scratch, real, int32s_at(histories[row]), lengths[row], settings)
    tokens[row] = _choose(x, scratch, count, settings, keys + 2 * row) if _is_finite(own, vocab) else NOT_FINITE


def _score(
    row: int,
    logits: Pointer,
    vocab: int,
    real: int,
    tokens: Pointer,
    top: int,
    logprobs: Pointer,
    ranks: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
) -> None:
    x, ids, values = logits + row * vocab, top_ids + row * top, top_logprobs + row * top
    best, chosen = _maximum(x, vocab), x[tokens[row]]
    total, likelier = 0.0, broadcast(0)
    for i in range(0, vocab, LANES):
        total += lane_sum(exp2((_load_row(x, i, vocab) - best) * LOG2_E))
    for rank in range(top):
        ids[rank], values[rank] = rank, -math.inf
    for i in range(0, real, LANES):
        vector = _load_row(x, i, real)
        likelier += if_less(chosen, vector, 1, 0)
        if top and lane_max(vector) > values[top - 1]:
            for token in range(i, min(i + LANES, real)):
                rank = top
                while rank and x[token] > values[rank - 1]:
                    if rank < top:
                        ids[rank], values[rank] = ids[rank - 1], values[rank - 1]
                    rank -= 1
                if rank < top:
                    ids[rank], values[rank] = token, x[token]
    normaliser = math.log(total) if _is_finite(x, vocab) else math.nan
    logprobs[row], ranks[row] = chosen - best - normaliser, np.int32(lane_sum(likelier)) + 1
    for rank in range(top):
        values[rank] = values[rank] - best - normaliser


@cache
def precompile() -> tuple[int, int]:
    return (
        compile_task(_sample, FLOAT32, WORD, WORD, WORD, INT32, INT64, INT32, INT32, INT32, FLOAT32, INT64, INT32),
        compile_task(_score, FLOAT32, WORD, WORD, INT32, WORD, FLOAT32, INT32, INT32, FLOAT32),
    )


class CpuSampler(Sampler):
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        if len(draws.masks) and draws.masks.shape[1] < 4 * -(-self.real_tokens // 32):
            raise ValueError(f"Masks of {draws.masks.shape[1]} bytes are too short for {self.real_tokens} tokens.")
        tokens = np.empty(len(logits), np.int32)
        histories = _row_addresses(draws.history.numpy(), draws.rows)
        masks = np.where(draws.mask_indices < 0, 0, _row_addresses(draws.masks, draws.mask_indices))
        biases = draws.bias_starts, draws.bias_ids, draws.bias_values
        lengths = draws.lengths.numpy()
        keys = noise_keys(draws.settings, lengths) if draws.settings["temperature"].any() else lengths  # never read
        self._run(0, logits, draws.settings, keys, histories, lengths, *biases, masks, tokens)
        return torch.from_numpy(tokens)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        rows, top = len(logits), min(top, self.real_tokens)
        if tokens.min() < 0 or tokens.max() >= logits.shape[1]:
            raise IndexError(f"Cannot score a token outside the vocabulary of {logits.shape[1]}.")
        columns = (
            np.empty(rows, np.float32),
            np.empty(rows, np.int32),
            np.empty((rows, top), np.int32),
            np.empty((rows, top), np.float32),
        )
        self._run(1, logits, tokens.int().contiguous().numpy(), top, *columns)
        return Scores(*map(torch.from_numpy, columns))

    def _run(self, task: int, logits: Tensor, *arguments: NDArray[Any] | int) -> None:
        words = [value if isinstance(value, int) else value.ctypes.data for value in arguments]
        vocab = logits.shape[1]
        thread_pool.run(
            precompile()[task], count_rows(logits, vocab), logits.data_ptr(), vocab, self.real_tokens, *words
        )


def _row_addresses(table: NDArray[Any], rows: NDArray[np.int32]) -> NDArray[np.int64]:
    return rows.astype(np.int64) * table.strides[0] + table.ctypes.data
