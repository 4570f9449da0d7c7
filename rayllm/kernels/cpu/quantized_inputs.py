"""Prepares activations for a matmul in `quantized.py`: gathers rows, permutes columns, and quantizes them."""

import numpy as np

from rayllm.kernels.cpu.jit import LANES, Pointer
from rayllm.kernels.cpu.pointers import words_at
from rayllm.kernels.cpu.quantized_tiles import (
    BLOCK_INPUTS,
    BLOCK_WORDS,
    PAIR_GROUP,
    STEPS,
    store_int8,
    store_int16,
    store_int32,
)
from rayllm.kernels.cpu.vectors import broadcast, lane_max, lane_sum, larger, load_first, store_first

TASK_ROWS = 8
_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


def gather(
    index: int, x: Pointer, y: Pointer, rows: int, inputs: int, width: int, sources: int, experts: int, orders: int
) -> None:
    """`y[i] = x[sources[i], orders[experts[i]]]`. Each of the three is an address, or 0 if it is not used."""
    for row in range(index * TASK_ROWS, min(rows, (index + 1) * TASK_ROWS)):
        source, target = x + (words_at(sources)[row] if sources else row) * inputs, y + row * width
        if orders:
            order = words_at(orders) + (words_at(experts)[row] if experts else 0) * width
            for i in range(width):
                target[i] = source[order[i]]
        else:
            for i in range(0, width, LANES):
                store_first(target + i, load_first(source + i, width - i), width - i)


def quantize_blocks(index: int, x: Pointer, inputs: int, blocks: Pointer, rows: int, width: int) -> None:
    """Quantize activations to int8, with a scale for each block, so that an outlier costs only its block precision."""
    for row in range(index * TASK_ROWS, min(rows, (index + 1) * TASK_ROWS)):
        for each in range(width // BLOCK_WORDS):
            source, left = x + (row * inputs + each * BLOCK_INPUTS), inputs - each * BLOCK_INPUTS
            block, largest, total = blocks + (row * width + each * BLOCK_WORDS), broadcast(1e-30), broadcast(0)
            for i in range(0, BLOCK_INPUTS, LANES):
                value = load_first(source + i, left - i)
                largest = larger(larger(value, 0 - value), largest)
            scale = lane_max(largest) * np.float32(1 / 127)
            for i in range(0, BLOCK_INPUTS, LANES):
                value = load_first(source + i, left - i) * (np.float32(1) / scale) + _ROUNDER - _ROUNDER
                store_int8(block, i // LANES, value)
                total += value
            summed = lane_sum(total)
            block[STEPS] = scale + (summed - summed)  # NaN if any value was not finite
            store_int32(block + (STEPS + 1), summed * np.float32(-128))


def pair_words(inputs: int) -> int:
    """Of a row that `quantize_pairs` writes."""
    return -(-inputs // (2 * STEPS)) * STEPS + -(-inputs // PAIR_GROUP)


def quantize_pairs(index: int, x: Pointer, inputs: int, pairs: Pointer, rows: int, width: int) -> None:
    """Quantize activations to int16, with a scale for each group."""
    for row in range(index * TASK_ROWS, min(rows, (index + 1) * TASK_ROWS)):
        source, target = x + row * inputs, pairs + row * width
        for first in range(0, inputs, PAIR_GROUP):
            last, largest, zeros = (
                min(inputs + -inputs % (2 * STEPS), first + PAIR_GROUP),
                broadcast(1e-30),
                broadcast(0),
            )
            for i in range(first, last, LANES):
                value = load_first(source + i, inputs - i)
                largest, zeros = larger(larger(value, 0 - value), largest), zeros + value * 0
            scale = lane_max(largest) * np.float32(1 / 32_760)
            for i in range(first, last, LANES):
                value = load_first(source + i, inputs - i) * (np.float32(1) / scale)
                store_int16(target, i // LANES, value + _ROUNDER - _ROUNDER)
            target[width - 1 - first // PAIR_GROUP] = scale + lane_sum(zeros)  # NaN if any value was not finite
