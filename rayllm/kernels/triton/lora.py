# mypy: allow-untyped-decorators
"""LoRA as two grouped matmuls. A program takes a tile of tokens that share an adapter, from anywhere in a step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayllm.kernels.interface import Activation
from rayllm.kernels.lora import TILE, LoraBatch, LoraWeights
from rayllm.kernels.triton.linear import apply_activation
from rayllm.kernels.triton.tiles import options

_SPLIT_INPUTS = 1024  # a step has few tiles, so the inputs are shared among programs too
_INPUTS, _COLUMNS = 64, 128


@triton.jit(do_not_specialize=["ranks", "tokens"])
def lora_shrink(
    low: tl.tensor,  # [splits, tokens, SECTIONS, RANK] float32
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is `(tiles, SECTIONS * RANK / 16, splits)`."""
    tile, split = tiles + tl.program_id(0) * (1 + TILE), tl.program_id(2)
    slot = tl.load(tile).to(tl.int64)
    if tl.load(ranks + slot, slot >= 0, 0) == 0:
        return
    own, rows = tl.load(tile + 1 + tl.arange(0, TILE)).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)
    total = tl.zeros((TILE, 16), tl.float32)
    for first in range(0, SPLIT, INPUTS):
        inputs = split * SPLIT + first + tl.arange(0, INPUTS)
        left = tl.load(x + own[:, None] * WIDTH + inputs, (own[:, None] >= 0) & (inputs < WIDTH), 0.0)
        right = tl.load(down + slot * STRIDE + rows[:, None] * WIDTH + inputs, inputs[None, :] < WIDTH, 0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    tl.store(low + (split * tokens + own[:, None]) * (SECTIONS * RANK) + rows, total, own[:, None] >= 0)


@triton.jit(do_not_specialize=["ranks", "tokens"])
def lora_expand(
    product: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    bounds: tl.tensor,  # [SECTIONS + 1] int32: the sections' first outputs
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is `(tiles, SECTIONS, tiles of the widest section's columns)`."""
    tile, section = tiles + tl.program_id(0) * (1 + TILE), tl.program_id(1)
    slot, start = tl.load(tile).to(tl.int64), tl.load(bounds + section) + tl.program_id(2) * COLUMNS
    rank, end = tl.load(ranks + slot, slot >= 0, 0), tl.load(bounds + section + 1)
    if (rank == 0) | (start >= end):
        return
    own, columns = tl.load(tile + 1 + tl.arange(0, TILE)).to(tl.int64)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    target, real = product + own * WIDTH + columns, (own >= 0) & (columns < end)
    total = tl.load(target, real, 0.0).to(tl.float32)
    for first in range(0, rank, 16):
        rows, left = first + tl.arange(0, 16), tl.zeros((TILE, 16), tl.float32)
        for split in range(SPLITS):
            left += tl.load(low + ((split * tokens + own) * SECTIONS + section) * RANK + rows, own >= 0, 0.0)
        right = tl.load(up + slot * STRIDE + rows[:, None] * WIDTH + columns, columns < end, 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    tl.store(target, total, real)


class TritonLora:
    def __init__(self, weights: LoraWeights, batch: LoraBatch, activation: Activation | None, gated: bool) -> None:
        self._weights, self._tiles, self._activation, self._gated = weights, batch.tiles, activation, gated
        self._bounds = torch.tensor([0, *weights.sections]).cumsum(0).to(batch.tiles.device, torch.int32)

    def __call__(self, x: Tensor, product: Tensor) -> Tensor:
        (down, up, ranks, widths), (tokens, inputs) = self._weights, x.shape
        slots, sections, rank, _ = down.shape
        tiles, split = min(tokens, tokens // TILE + slots), min(_SPLIT_INPUTS, inputs + -inputs % _INPUTS)
        splits, shared = -(-inputs // split), (tokens, down.stride(0), sections, rank)
        low = x.new_empty((splits, tokens, sections, rank), dtype=torch.float32)
        lora_shrink[tiles, sections * rank // 16, splits](
            low, x, down, ranks, self._tiles, *shared, inputs, split, _INPUTS, TILE, **options(4)
        )
        lora_expand[tiles, sections, -(-max(widths) // _COLUMNS)](
            product, low, up, ranks, self._tiles, self._bounds, *shared, sum(widths), splits, _COLUMNS, TILE,
            **options(4),
        )  # fmt: skip
        return apply_activation(product, self._activation, self._gated)
