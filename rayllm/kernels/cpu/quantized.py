"""Matmuls with quantized weights, which are dequantized in registers, and grouped matmuls with experts in any format.

Weights are packed in the order in which a matmul reads them: as one stream, or as one for each step of a block. A gated
panel holds gate columns in its first half, and in its second the columns that they multiply.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayllm.kernels.cpu import quantized_inputs, thread_pool
from rayllm.kernels.cpu.jit import HAS_PAIRS, HAS_VNNI, LANES, Pointer, Record, compile_task
from rayllm.kernels.cpu.linear import ACTIVATIONS, CACHE_WAY_BYTES, FORMATS, activate, stored_dtype
from rayllm.kernels.cpu.memory import count_rows
from rayllm.kernels.cpu.pointers import FLOAT32, WORD, floats_at, record_type, stack_floats, words_at
from rayllm.kernels.cpu.quantized_tiles import (
    BLOCK_WORDS,
    COLUMNS,
    FP4,
    FP8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    PAIR_GROUP,
    PAIRS,
    ROWS,
    STEP_BYTES,
    STEP_INPUTS,
    STEPS,
    STREAM_STEPS,
    VNNI,
    add_group,
)
from rayllm.kernels.cpu.vectors import broadcast, load, store, store_first
from rayllm.kernels.interface import Activation
from rayllm.kernels.quantized import Quantized, Weight
from rayllm.kernels.store import WeightStore

_KINDS = {"int8": INT8, "fp8": FP8, "int4": INT4, "nvfp4": NVFP4, "mxfp4": MXFP4}
_QUANTIZERS = {VNNI: quantized_inputs.quantize_blocks, PAIRS: quantized_inputs.quantize_pairs}
_TASK_BYTES = 32_768  # a smaller task is not worth handing to another thread
_BAND_WORDS = 100_000  # activations that stay in the second-level cache while the weights stream past
_PREFETCH_BYTES = 512 * STREAM_STEPS  # how far ahead to read in each stream when a panel is used only once

# `width` is a row of activations, in words. `panel_bytes` and `block_bytes` count the bytes in one stream.
_WORDS = ["inputs", "width", "outputs", "panels", "group", "panel_bytes", "step_stride", "block_bytes", "task_panels"]
_TABLES = ["scales", "zeros", "bias"]
_FIELDS = np.dtype([(name, np.int64) for name in (*_WORDS, *_TABLES, "activation", "gated", "row_scales")])
_LAYOUT, _ = record_type(_FIELDS)


def _multiply(
    index: int, layout: Record, qweight: Pointer, x: Pointer, y: Pointer, rows: int, bands: int, table: int
) -> None:
    """One band of rows by `task_panels` panels. For experts, `table` has each band's expert, start and end."""
    inputs, outputs, group, panel_bytes = layout.inputs, layout.outputs, layout.group, layout.panel_bytes
    band, part = divmod(index, -(-layout.panels // layout.task_panels))
    all_tiles = -(-rows // ROWS)
    expert, first_row = 0, all_tiles * band // bands * ROWS
    count = min(rows, all_tiles * (band + 1) // bands * ROWS) - first_row
    if table:
        entry = words_at(table) + 3 * band
        expert, first_row, count = entry[0], entry[1], entry[2] - entry[1]
    tiles, groups, width = -(-count // ROWS), -(-inputs // group), COLUMNS // 2 if layout.gated else COLUMNS
    sums = stack_floats(ROWS * COLUMNS)
    for panel in range(part * layout.task_panels, min(layout.panels, (part + 1) * layout.task_panels)):
        number, bias = expert * layout.panels + panel, floats_at(layout.bias) + panel * COLUMNS
        for tile in range(tiles):
            row = first_row + count * tile // tiles
            height = first_row + count * (tile + 1) // tiles - row
            for i in range(0, height * COLUMNS, LANES):
                store(sums + i, broadcast(0))
            # Each tile fetches its share of the next panel, so that memory and arithmetic are busy together.
            ahead = _PREFETCH_BYTES if tiles == 1 else panel_bytes + panel_bytes * tile // tiles
            where = (qweight, number * panel_bytes, layout.step_stride, ahead, -(-layout.block_bytes // tiles))
            for each in range(groups):
                at, last = (number * groups + each) * COLUMNS, min(inputs, (each + 1) * group)
                scales = floats_at(layout.scales) + (number * COLUMNS if layout.row_scales else at)
                span = (layout.width, each * group, last, scales, layout.zeros + at)
                add_group(sums, height, x + row * layout.width, span, where)
            for i in range(height):
                for lane in range(0, width, LANES):
                    found, column = sums + (i * COLUMNS + lane), panel * width + lane
                    value = activate(load(found) + load(bias + lane), layout.activation)
                    if layout.gated:
                        value = value * (load(found + width) + load(bias + (width + lane)))
                    store_first(y + ((row + i) * outputs + column), value, outputs - column)


@cache
def _compile(kind: Any) -> tuple[int, int, int | None]:
    return (
        compile_task(_multiply, _LAYOUT, kind, FLOAT32, FLOAT32, WORD, WORD, WORD),
        compile_task(quantized_inputs.gather, FLOAT32, FLOAT32, *[WORD] * 6),
        compile_task(_QUANTIZERS[kind], FLOAT32, WORD, FLOAT32, WORD, WORD) if kind in _QUANTIZERS else None,
    )


def _kind(weight: Weight) -> Any:
    if isinstance(weight, Tensor):
        return FORMATS[stored_dtype(weight.dtype)]
    if weight.kind == "int8" and weight.narrow_inputs and weight.scales.shape[1] == 1 and (HAS_VNNI or HAS_PAIRS):
        return VNNI if HAS_VNNI else PAIRS
    return _KINDS[weight.kind]


class CpuQuantizedLinear:
    """`weights` is one matrix, or one for each expert."""

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None,
        activation: Activation | None,
        gated: bool,
        memory: WeightStore,
    ) -> None:
        like, experts = weights[0], len(weights)
        self._kind, self._gated = _kind(like), gated
        self._tasks = _compile(self._kind)
        self._height, self._columns = like.shape if isinstance(like, Tensor) else like.qweight.shape
        self.inputs = self._columns if isinstance(like, Tensor) else like.inputs
        self.outputs = self._height // 2 if gated else self._height
        self._panels = -(-self.outputs // (COLUMNS // 2 if gated else COLUMNS))
        blocks = -(-self._columns // (STEPS * STEP_INPUTS.get(self._kind, 1)))
        widths = {VNNI: blocks * BLOCK_WORDS, PAIRS: quantized_inputs.pair_words(self._columns)}
        self._width = widths.get(self._kind, self._columns)
        step_bytes = STEP_BYTES[self._kind]
        panel_bytes, streams = blocks * STREAM_STEPS * step_bytes, STEPS // STREAM_STEPS
        used = experts * self._panels * panel_bytes
        stream_bytes = used + (CACHE_WAY_BYTES // streams - used) % CACHE_WAY_BYTES
        step_stride = step_bytes if streams == 1 else stream_bytes
        extents = STEPS, experts, self._panels, blocks, step_bytes
        strides = step_stride, self._panels * panel_bytes, panel_bytes, STREAM_STEPS * step_bytes, 1

        def pack(target: Tensor) -> None:
            for expert, weight in enumerate(weights):
                self._pack(weight, target.as_strided(extents, strides)[:, expert])

        self._qweight = memory.fill([streams * stream_bytes], torch.uint8, pack).as_strided(extents, strides)

        quantized = [weight for weight in weights if isinstance(weight, Quantized)]
        scales = [each.scales for each in quantized] or [torch.ones(self._height, 1)] * experts
        self._scales = memory.keep(lambda: self._by_group(scales))
        zeros = [table for each in quantized for table in (each.zeros, each.block_scales) if table is not None]
        self._zeros = memory.keep(lambda: self._by_group(zeros)) if zeros else torch.empty(0)
        self._bias = self._by_group([torch.zeros(self._height, 1) if bias is None else bias.float()[:, None]])
        orders = [each.order for each in quantized if each.order is not None]
        self._orders = memory.keep(lambda: torch.stack(orders)) if orders else None

        task_panels = -(-_TASK_BYTES // (streams * panel_bytes))
        self._band_tasks = -(-self._panels // task_panels)
        self._band_rows = ROWS * max(8, _BAND_WORDS // (self._width * ROWS))
        group = quantized[0].block or quantized[0].group if quantized else self._columns
        shape = self._columns, self._width, self.outputs, self._panels, PAIR_GROUP if self._kind == PAIRS else group
        sizes = panel_bytes, step_stride, STREAM_STEPS * step_bytes, task_panels
        tables = (each.data_ptr() for each in (self._scales, self._zeros, self._bias))
        options = ACTIVATIONS[activation], gated, self._kind in (*FP4, PAIRS)
        self._layout = np.array((*shape, *sizes, *tables, *options), _FIELDS)
        self._addresses = self._layout.ctypes.data, self._qweight.data_ptr()

    def __call__(self, x: Tensor) -> Tensor:
        rows = count_rows(x, self.inputs)
        return self.multiply(x, rows, -(-rows // self._band_rows))

    def multiply(self, x: Tensor, rows: int, bands: int, table: int = 0, experts: int = 0, sources: int = 0) -> Tensor:
        """The last three arguments are addresses of int64 arrays, and are given only for experts.

        `table` has each band's expert, start and end. Row `i` of the result is `x[sources[i]]` by `experts[i]`.
        """
        multiply, gather, quantize = self._tasks
        tasks = -(-rows // quantized_inputs.TASK_ROWS)
        if sources or self._orders is not None:
            given, x = x, x.new_empty(rows, self._columns)
            orders = 0 if self._orders is None else self._orders.data_ptr()
            shape = rows, self.inputs, self._columns
            thread_pool.run(gather, tasks, given.data_ptr(), x.data_ptr(), *shape, sources, experts, orders)
        if quantize:
            given, x = x, x.new_empty(rows, self._width)
            thread_pool.run(quantize, tasks, given.data_ptr(), self._columns, x.data_ptr(), rows, self._width)
        y = x.new_empty(rows, self.outputs)
        thread_pool.run(
            multiply, bands * self._band_tasks, *self._addresses, x.data_ptr(), y.data_ptr(), rows, bands, table
        )
        return y

    def rows(self, ids: Tensor) -> Tensor:
        assert self._kind in (INT8, PAIRS, VNNI), "only int8 rows can be read"
        rows = ids.numpy()
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._height:
            raise IndexError(f"Expected row ids from 0 to {self._height - 1}, found {rows.min()} to {rows.max()}.")
        panels, columns = np.divmod(rows, COLUMNS)
        packed = self._qweight[:, 0].unflatten(3, (COLUMNS, -1)).numpy()
        qweight = packed[:, panels, :, columns].swapaxes(1, 2)  # [ids, blocks, steps, inputs in a step]
        qweight = qweight.reshape(len(rows), packed[:, 0, :, 0].size)[:, : self.inputs]
        values = (qweight ^ 128 if self._kind == VNNI else qweight).view(np.int8)
        return torch.from_numpy(values * self._scales.numpy()[0, panels, :, columns])

    def _in_panels(self, values: Tensor, columns: int) -> Tensor:
        """From `[height, n]` to `[panels, COLUMNS, columns]`, padded with zeros."""
        halves = values.unflatten(0, (2 if self._gated else 1, -1))
        padding = (0, columns - values.shape[1], 0, self._panels * COLUMNS // len(halves) - self.outputs)
        halves = functional.pad(halves, padding) if any(padding) else halves
        return halves.reshape(len(halves), self._panels, -1, columns).transpose(0, 1).flatten(1, 2)

    def _by_group(self, tables: list[Tensor]) -> Tensor:
        """[experts, panels, groups, COLUMNS]"""
        return torch.stack([self._in_panels(table, table.shape[1]).mT for table in tables]).contiguous()

    def _pack(self, weight: Weight, target: Tensor) -> None:
        """`target` is `[STEPS, panels, blocks, bytes]`."""
        values = weight.to(stored_dtype(weight.dtype)) if isinstance(weight, Tensor) else weight.qweight
        blocks = target.shape[2]
        if self._kind == VNNI:
            panels = self._in_panels(values ^ 128, blocks * STEPS * 4).contiguous().view(torch.int32)
        elif self._kind == PAIRS:
            panels = self._in_panels(values, blocks * STEPS * 2).contiguous().view(torch.int16)
        else:
            panels = self._in_panels(values, blocks * STEPS)
        if self._kind in (INT4, *FP4):
            low, high = panels.unflatten(1, (-1, 2, LANES)).unbind(2)
            panels = (low | high << 4).flatten(1, 2)
        target.view(panels.dtype).copy_(panels.unflatten(2, (blocks, STEPS)).permute(3, 0, 2, 1))
