"""A recurrent layer between its projections. A task takes one group of heads through one sequence's tokens.

Tokens are taken one at a time, in a prompt too, so a token's result has the same bits in chunks of any size.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.cpu import thread_pool
from rayllm.kernels.cpu.jit import LANES, Pointer, Record, compile_task, device
from rayllm.kernels.cpu.pointers import INT32, floats_at, int32s_at, record_type, stack_floats, stack_words
from rayllm.kernels.cpu.vectors import broadcast, fma, lane_sum, load, load_first, sigmoid, store, store_first
from rayllm.kernels.interface import AttentionMetadata, RecurrentInputs, RecurrentWeights
from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.protocol.step import READ_ONLY, StateRole

_ROLES, _WORKING, _SOURCE, _CHECKPOINT = len(StateRole), *map(int, StateRole)

# A record has addresses for tensors, and 0 for one that the layer lacks.
_SIZES = ["groups", "sharers", "key_size", "value_size", "norm_size", "taps", "width", "history_at", "page"]
_WORDS = [*_SIZES, "queries_at", "keys_at", "values_at", "pages", *RecurrentWeights._fields]
_LAYER = np.dtype([*((name, np.int64) for name in _WORDS), *((name, np.float64) for name in ("eps", "low", "high"))])
_STEP_WORDS = [*RecurrentInputs._fields, *(f"{name}_stride" for name in RecurrentInputs._fields), "out"]
_STEP = np.dtype([(name, np.int64) for name in (*_STEP_WORDS, "positions", "blocks", "table_width")])


@device
def _locate(layer: Record, table: Pointer, index: int) -> Pointer:
    page = np.uint32(index) // np.uint32(layer.page)
    return floats_at(layer.pages) + (table[page] * layer.page + index - np.int64(page) * layer.page)


@device
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_first(target + i, load_first(source + i, count - i), count - i)


@device
def _move_history(layer: Record, table: Pointer, sections: Pointer, history: Pointer, saving: bool) -> None:
    """Between a state and `history`, which has the last inputs of this group's channels alone."""
    for tap in range(layer.taps - 1):
        for section in range(3):
            index = layer.history_at + tap * layer.width + sections[2 * section]
            end = index + sections[2 * section + 1]
            while index < end:
                stored, count = _locate(layer, table, index), min(end - index, layer.page - index % layer.page)
                _copy(stored if saving else history, history if saving else stored, count)
                history, index = history + count, index + count


@device
def _convolve(layer: Record, x: Pointer, sections: Pointer, history: Pointer, width: int, mixed: Pointer) -> None:
    """One token. Its inputs join the `history`."""
    for section in range(3):
        first, size = sections[2 * section], sections[2 * section + 1]
        for i in range(0, size, LANES):
            count, weights, seen = size - i, floats_at(layer.conv) + (first + i), history + i
            total, value = load_first(floats_at(layer.conv_bias) + (first + i), count), load_first(seen, count)
            for tap in range(1, layer.taps):
                total = fma(value, load_first(weights, count), total)
                value = load_first(seen + width if tap < layer.taps - 1 else x + (first + i), count)
                store_first(seen, value, count)
                weights, seen = weights + layer.width, seen + width
            total = fma(value, load_first(weights, count), total)
            store_first(mixed + i, total * sigmoid(total), count)
        history, mixed = history + size, mixed + size


@device
def _dot(left: Pointer, right: Pointer, size: int) -> float:
    total = broadcast(0)
    for i in range(0, size, LANES):
        total = fma(load_first(left + i, size - i), load_first(right + i, size - i), total)
    result: float = lane_sum(total)
    return result


@device
def _scale_to(x: Pointer, size: int, length: float) -> None:
    scale = broadcast(length / math.sqrt(_dot(x, x, size) + 1e-6))
    for i in range(0, size, LANES):
        store(x + i, load(x + i) * scale)


@device
def _advance_row(
    old: Pointer, new: Pointer, query: Pointer, size: int, decay: float, update: float, beta: float
) -> float:
    """The key follows the query. `beta` of what the row already gives for that key is taken from the update."""
    key, total = query + size, broadcast(0)
    if beta != 0:
        for i in range(0, size, LANES):
            total = fma(load(old + i), load(key + i), total)
        update -= beta * decay * lane_sum(total)
    total, decays, updates = broadcast(0), broadcast(decay), broadcast(update)
    for i in range(0, size, LANES):
        value = fma(load(key + i), updates, load(old + i) * decays)
        store(new + i, value)
        total = fma(value, load(query + i), total)
    result: float = lane_sum(total)
    return result


@device
def _gate(y: Pointer, gate: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        opening = load_first(gate + i, size - i)
        store_first(y + i, load_first(y + i, size - i) * opening * sigmoid(opening), size - i)


@device
def _normalise(layer: Record, y: Pointer, gains: Pointer, width: int) -> None:
    size = layer.norm_size
    for start in range(0, width, size):
        scale, end = broadcast(1 / math.sqrt(_dot(y + start, y + start, size) / size + layer.eps)), start + size
        for i in range(start, end, LANES):
            store_first(y + i, load_first(y + i, end - i) * scale * load_first(gains + i, end - i), end - i)


def _recur(index: int, layer: Record, step: Record, query_starts: Pointer, ends: Pointer, rows: Pointer) -> None:
    sequence, group = divmod(index, layer.groups)
    first, last = query_starts[sequence], query_starts[sequence + 1]
    if first == last:
        return
    start, positions = ends[sequence] - (last - first), int32s_at(step.positions) + rows[sequence] * _ROLES
    tables = int32s_at(step.blocks) + rows[sequence] * _ROLES * step.table_width
    working, checkpoint = tables + _WORKING * step.table_width, tables + _CHECKPOINT * step.table_width
    source = tables + _SOURCE * step.table_width if positions[_SOURCE] == start else working

    size, values = layer.key_size, layer.sharers * layer.value_size
    sections = stack_words(6)  # the first channel and the size of its queries, keys and values
    width = 2 * size + values
    sections[0], sections[2] = layer.queries_at + group * size, layer.keys_at + group * size
    sections[1], sections[3], sections[4], sections[5] = size, size, layer.values_at + group * values, values
    zeros = stack_floats(size + layer.taps * width)
    mixed, history = zeros + size, zeros + (size + width)
    for i in range(size + layer.taps * width):
        zeros[i] = 0
    read_only = positions[_WORKING] == READ_ONLY
    passing = stack_floats(values * size * read_only)  # its matrices from token to token
    if start:
        _move_history(layer, source, sections, history, False)

    for token in range(first, last):
        position = start + token - first
        due = position + 1 == positions[_CHECKPOINT]
        _convolve(layer, floats_at(step.channels) + token * step.channels_stride, sections, history, width, mixed)
        if step.beta:
            _scale_to(mixed, size, size**-0.5)
            _scale_to(mixed + size, size, 1.0)
        y = floats_at(step.out) + (token * layer.groups + group) * values
        for sharer in range(layer.sharers):
            head = group * layer.sharers + sharer
            x = np.float64(floats_at(step.dt)[token * step.dt_stride + head]) + floats_at(layer.dt_bias)[head]
            dt = x if x > 30 else math.log1p(math.exp(x))
            dt = layer.low if dt < layer.low else layer.high if dt > layer.high else dt
            decay, strength, beta, skip = math.exp(-floats_at(layer.rates)[head] * dt), dt, 0.0, 0.0
            decay = 0.0 if decay < 1e-20 else decay  # which keeps products away from denormal numbers
            if step.beta:
                strength = beta = 1 / (1 + math.exp(-floats_at(step.beta)[token * step.beta_stride + head]))
            else:
                skip = floats_at(layer.skips)[head]
            for own in range(sharer * layer.value_size, (sharer + 1) * layer.value_size):
                at, value = (group * values + own) * size, mixed[2 * size + own]
                new = passing + own * size if read_only else _locate(layer, working, at)
                old = new if token > first else _locate(layer, source, at) if start else zeros
                y[own] = _advance_row(old, new, mixed, size, decay, strength * value, beta) + skip * value
                if due:
                    _copy(_locate(layer, checkpoint, at), new, size)
        if due:
            _move_history(layer, checkpoint, sections, history, True)
        gate = floats_at(step.gate) + (token * step.gate_stride + group * values)
        if not step.beta:
            _gate(y, gate, values)
        _normalise(layer, y, floats_at(layer.gains) + group * values, values)
        if step.beta:
            _gate(y, gate, values)
    if not read_only:
        _move_history(layer, working, sections, history, True)


@cache
def _compile() -> int:
    return compile_task(_recur, record_type(_LAYER)[0], record_type(_STEP)[0], INT32, INT32, INT32)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CpuRecurrence:
    """A step that calls it is not replayed, because checking the step's blocks is a torch operation."""

    def __init__(self, heads: RecurrentHeads, weights: RecurrentWeights, eps: float, pages: Tensor) -> None:
        self._task, self._heads, self._weights, self._pages = _compile(), heads, weights, pages.view(torch.float32)
        sharers = heads.values // heads.groups
        sizes = heads.groups, sharers, heads.key_size, heads.value_size, heads.norm_size, heads.taps
        layout = heads.channels, heads.matrices_size, self._pages.shape[1], *heads.offsets, pages.data_ptr()
        self._layer = np.array([(*sizes, *layout, *map(_address, weights), eps, *heads.step_limits)], _LAYER)

    @staticmethod
    def takes(heads: RecurrentHeads, pages: Tensor) -> bool:
        """A row of a matrix must be whole vectors, and lie within one page."""
        return heads.key_size % LANES == 0 and pages.shape[1] % (4 * heads.key_size) == 0

    def __call__(self, inputs: RecurrentInputs, batch: AttentionMetadata) -> Tensor:
        assert batch.states is not None
        self._check(inputs, batch)
        (rows, positions, blocks, _), out = batch.states, torch.empty(inputs.gate.shape, dtype=torch.float32)
        strides = (0 if each is None else each.stride(0) for each in inputs)
        tables = positions.data_ptr(), blocks.data_ptr(), blocks.shape[2]
        step = np.array([(*map(_address, inputs), *strides, out.data_ptr(), *tables)], _STEP)
        order = batch.query_starts.data_ptr(), batch.context_lens.data_ptr(), rows.data_ptr()
        thread_pool.run(self._task, len(rows) * self._heads.groups, self._layer.ctypes.data, step.ctypes.data, *order)
        return out

    def _check(self, inputs: RecurrentInputs, batch: AttentionMetadata) -> None:
        assert batch.states is not None
        heads, rows, blocks = self._heads, batch.states.rows, batch.states.blocks
        tokens = max(int(batch.query_starts[-1]), len(inputs.gate))
        for each, width in zip(inputs, (heads.channels, heads.value_width, heads.values, heads.values), strict=True):
            if each is not None and (
                each.shape != (tokens, width) or each.dtype != torch.float32 or each.stride(1) != 1
            ):
                raise ValueError(f"Expected float32 rows of shape {(tokens, width)}, found {each.dtype} {each.shape}.")
        used = blocks.index_select(0, rows).numpy()  # which raises for a row that is not there
        count, page = self._pages.shape
        if used.shape[2] * page < heads.state_size or not 0 <= used.min() <= used.max() < count:
            raise IndexError(f"A recurrent state's blocks are too few, or lie outside the {count} there are.")
