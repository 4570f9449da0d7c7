"""LoRA's products, and then the activation. A task takes one token, so its batch cannot matter."""

from functools import cache

import numpy as np
from torch import Tensor

from rayllm.kernels.cpu import thread_pool
from rayllm.kernels.cpu.jit import LANES, Pointer, Record, compile_task, device
from rayllm.kernels.cpu.linear import ACTIVATIONS, activate
from rayllm.kernels.cpu.memory import count_rows
from rayllm.kernels.cpu.pointers import FLOAT32, floats_at, int32s_at, record_type, stack_floats
from rayllm.kernels.cpu.vectors import broadcast, fma, lane_sum, load_first, store_first
from rayllm.kernels.interface import Activation
from rayllm.kernels.lora import LoraBatch, LoraWeights

_ADDRESSES = ["down", "up", "ranks", "slots", "widths"]
_WORDS = [*_ADDRESSES, "sections", "stride", "rank", "inputs", "outputs", "activation", "gated"]
_FIELDS = np.dtype([(name, np.int64) for name in _WORDS])


@device
def _shrink(low: Pointer, x: Pointer, down: Pointer, inputs: int) -> None:
    """Four rows at a time, for four independent sums."""
    a = b = c = d = broadcast(0)
    for i in range(0, inputs, LANES):
        values, row, left = load_first(x + i, inputs - i), down + i, inputs - i
        a, b = fma(values, load_first(row, left), a), fma(values, load_first(row + inputs, left), b)
        c, d = fma(values, load_first(row + 2 * inputs, left), c), fma(values, load_first(row + 3 * inputs, left), d)
    low[0], low[1], low[2], low[3] = lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)


@device
def _expand(y: Pointer, low: Pointer, up: Pointer, stride: int, width: int) -> None:
    for i in range(0, width, LANES):
        row, left = up + i, width - i
        first = fma(load_first(row + stride, left), low[1], load_first(row, left) * low[0])
        second = fma(load_first(row + 3 * stride, left), low[3], load_first(row + 2 * stride, left) * low[2])
        store_first(y + i, load_first(y + i, left) + (first + second), left)


def _adapt(token: int, layer: Record, x: Pointer, product: Pointer, y: Pointer) -> None:
    slot, inputs, outputs, low = int32s_at(layer.slots)[token], layer.inputs, layer.outputs, stack_floats(4)
    own, first = product + token * outputs, 0
    for section in range(layer.sections if slot >= 0 else 0):
        down = floats_at(layer.down) + (slot * layer.stride + section * layer.rank * inputs)
        up, width = floats_at(layer.up) + (slot * layer.stride + first), int32s_at(layer.widths)[section]
        for row in range(0, int32s_at(layer.ranks)[slot], 4):
            _shrink(low, x + token * inputs, down + row * inputs, inputs)
            _expand(own + first, low, up + row * outputs, outputs, width)
        first += width
    width = outputs // 2 if layer.gated else outputs
    for i in range(0, width if layer.activation else 0, LANES):
        value = activate(load_first(own + i, width - i), layer.activation)
        if layer.gated:
            value = value * load_first(own + (width + i), width - i)
        store_first(y + (token * width + i), value, width - i)


@cache
def _compile() -> int:
    return compile_task(_adapt, record_type(_FIELDS)[0], FLOAT32, FLOAT32, FLOAT32)


class CpuLora:
    def __init__(self, weights: LoraWeights, batch: LoraBatch, activation: Activation | None, gated: bool) -> None:
        self._task, self._held, self._gated = _compile(), (weights, batch), gated
        self._widths, (_, sections, rank, self._inputs) = np.array(weights.sections, np.int32), weights.down.shape
        self._outputs, self._max_tokens = sum(weights.sections), len(batch.slots)
        tensors = weights.down, weights.up, weights.ranks, batch.slots
        addresses = *(each.data_ptr() for each in tensors), self._widths.ctypes.data
        sizes = sections, weights.down.stride(0), rank, self._inputs, self._outputs
        self._layer = np.array((*addresses, *sizes, ACTIVATIONS[activation], gated), _FIELDS)
        self._address = self._layer.ctypes.data

    def __call__(self, x: Tensor, product: Tensor) -> Tensor:
        rows = count_rows(x, self._inputs)
        if not rows == count_rows(product, self._outputs) <= self._max_tokens:
            raise ValueError(
                f"Expected a product of {rows} rows, and at most {self._max_tokens}, found {len(product)}."
            )
        y = x.new_empty(rows, self._outputs // 2) if self._gated else product
        thread_pool.run(self._task, rows, self._address, x.data_ptr(), product.data_ptr(), y.data_ptr())
        return y
