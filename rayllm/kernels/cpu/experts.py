"""A mixture of experts: route, sort the pairs of a token and an expert by expert, multiply in groups, and sum.

A token's pairs are summed in their given order, so its result does not depend on where the sort put them.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.cpu import thread_pool
from rayllm.kernels.cpu.jit import LANES, Pointer, compile_task
from rayllm.kernels.cpu.memory import count_rows
from rayllm.kernels.cpu.pointers import FLOAT32, INT32, INT64, WORD, stack_floats, stack_words
from rayllm.kernels.cpu.quantized import CpuQuantizedLinear
from rayllm.kernels.cpu.vectors import broadcast, fma, load_first, store_first
from rayllm.kernels.interface import Activation
from rayllm.kernels.moe import Routing
from rayllm.kernels.quantized import Weight
from rayllm.kernels.store import WeightStore


def _route(
    token: int, logits: Pointer, count: int, top_k: int, normalised: int, ids: Pointer, weights: Pointer
) -> None:
    row, pair = logits + token * count, token * top_k
    left = stack_floats(count)
    for expert in range(count):
        left[expert] = row[expert] if row[expert] > -3e38 else -3e38  # even NaN must pick experts that differ
    for i in range(pair, pair + top_k):
        best = 0
        for expert in range(1, count):
            if left[expert] > left[best]:
                best = expert
        ids[i], left[best] = best, -np.inf
    highest, total = row[ids[pair]], 0.0
    for i in range(top_k if normalised else count):
        total += math.exp(row[ids[pair + i] if normalised else i] - highest)
    for i in range(pair, pair + top_k):
        weights[i] = math.exp(row[ids[i]] - highest) / total


def _sort(index: int, ids: Pointer, indices: Pointer, pairs: int, count: int, top_k: int, max_bands: int) -> None:
    """Writes each pair's sorted row, then each row's token and expert, then the bands. Unused bands are left empty."""
    tokens, experts, bands = indices + pairs, indices + 2 * pairs, indices + 3 * pairs
    starts = stack_words(count)
    for expert in range(count):
        starts[expert] = 0
    for pair in range(pairs):
        indices[pair], tokens[pair], experts[pair] = -1, 0, 0  # which a pair of another rank's leaves
        if ids[pair] >= 0:
            starts[ids[pair]] += 1
    for i in range(3 * max_bands):
        bands[i] = 0
    start = 0
    for expert in range(count):
        size, starts[expert] = starts[expert], start
        if size:
            bands[0], bands[1], bands[2] = expert, start, start + size
            bands, start = bands + 3, start + size
    for pair in range(pairs):
        if ids[pair] >= 0:
            at = indices[pair] = starts[ids[pair]]
            tokens[at], experts[at] = pair // top_k, ids[pair]
            starts[ids[pair]] += 1


def _combine(token: int, outs: Pointer, indices: Pointer, weights: Pointer, top_k: int, width: int, y: Pointer) -> None:
    for i in range(0, width, LANES):
        total = broadcast(0)
        for pair in range(token * top_k, (token + 1) * top_k):
            if indices[pair] >= 0:
                total = fma(load_first(outs + (indices[pair] * width + i), width - i), weights[pair], total)
        store_first(y + (token * width + i), total, width - i)


@cache
def _compile() -> tuple[int, int, int]:
    return (
        compile_task(_route, FLOAT32, WORD, WORD, WORD, INT32, FLOAT32),
        compile_task(_sort, INT32, INT64, WORD, WORD, WORD, WORD),
        compile_task(_combine, FLOAT32, INT64, FLOAT32, WORD, WORD, FLOAT32),
    )


class CpuRouter:
    """For a softmax alone, with no groups, correction or scales."""

    def __init__(self, routing: Routing) -> None:
        self._task, self._top_k, self._normalised = _compile()[0], routing.top_k, int(routing.renormalize)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        count = logits.shape[1]
        shape = count_rows(logits, count), self._top_k
        ids, weights = logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)
        outputs = ids.data_ptr(), weights.data_ptr()
        thread_pool.run(self._task, shape[0], logits.data_ptr(), count, self._top_k, self._normalised, *outputs)
        return ids, weights


class CpuExperts:
    def __init__(
        self, first: Sequence[Weight], second: Sequence[Weight], activation: Activation, gated: bool, store: WeightStore
    ) -> None:
        self._tasks, self._count = _compile()[1:], len(first)
        self._first = CpuQuantizedLinear(first, None, activation, gated, store)
        self._second = CpuQuantizedLinear(second, None, None, False, store)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        sort, combine = self._tasks
        rows, top_k = count_rows(x, self._first.inputs), ids.shape[1]
        if (count_rows(weights, top_k), len(ids), ids.dtype, ids.is_contiguous()) != (rows, rows, torch.int32, True):
            raise ValueError(f"Expected contiguous int32 ids for {rows} tokens, found {ids.dtype} {list(ids.shape)}.")
        pairs = rows * top_k
        bands = min(pairs, self._count)
        scratch = x.new_empty(3 * pairs + 3 * bands, dtype=torch.int64)
        indices, tokens, experts, table = (scratch.data_ptr() + 8 * pairs * i for i in range(4))
        thread_pool.run(sort, 1, ids.data_ptr(), indices, pairs, self._count, top_k, bands)
        inner = self._first.multiply(x, pairs, bands, table, experts, tokens)
        outs = self._second.multiply(inner, pairs, bands, table, experts)
        y = x.new_empty(rows, self._second.outputs)
        thread_pool.run(
            combine, rows, outs.data_ptr(), indices, weights.data_ptr(), top_k, self._second.outputs, y.data_ptr()
        )
        return y
