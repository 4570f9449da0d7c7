"""Quantized matrices and experts on a GPU: their layout, and how their matmuls are tiled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rayllm.kernels.interface import Activation
from rayllm.kernels.quantized import FOUR_BITS, Quantized, Weight
from rayllm.kernels.store import WeightStore
from rayllm.kernels.triton import matmul
from rayllm.kernels.triton.linear import apply_activation
from rayllm.kernels.triton.tiles import A100, FP8, FP8_CAPABILITY, H100, Gpu, options

_SHARED_BYTES = {H100.capability: 200 << 10, A100.capability: 140 << 10}  # for the pipeline's stages
_MIN_SHARED_BYTES = 80 << 10
_MAX_SPLITS = 8
_SUMMED_COLUMNS = 1024


class Tile(NamedTuple):
    max_rows: float  # the largest batch that uses this tile; for experts, the average expert's batch
    rows: int
    columns: int
    warps: int


_TILES = (Tile(16, 16, 64, 4), Tile(64, 64, 64, 4), Tile(256, 64, 128, 8), Tile(math.inf, 128, 128, 8))
_HOPPER_FP8 = (*_TILES[:-1], Tile(math.inf, 256, 128, 8))
_FOUR_BIT_EXPERTS = (*_TILES[:2], Tile(math.inf, 64, 128, 8))  # with more rows, registers would spill
_FLOAT32 = (Tile(math.inf, 16, 32, 4),)  # exact matmuls cannot use tensor cores


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Which rows each expert multiplies. A row is a pair of a token and one of its experts."""

    topk_ids: Tensor  # [rows]: each one's expert
    counts: Tensor  # [experts, padded to a power of two]
    pair_ids: Tensor  # [experts, rows]
    elsewhere: int = 0  # experts on other ranks, whose rows nothing writes


class PackedWeights:
    """One matrix, or one for each expert."""

    def __init__(self, weights: Sequence[Weight], store: WeightStore, dtype: torch.dtype, gpu: Gpu) -> None:
        quantized = [weight for weight in weights if isinstance(weight, Quantized)]
        like, self._dtype, self._gpu = weights[0], dtype, gpu
        self.outputs, self._columns = like.shape if isinstance(like, Tensor) else like.qweight.shape
        self.inputs = quantized[0].inputs if quantized else self._columns
        self._kind = quantized[0].kind if quantized else None
        self._group = quantized[0].group if quantized and quantized[0].scales.shape[1] > 1 else None
        narrow = self._kind == "fp8" and quantized[0].narrow_inputs and dtype.itemsize == 2
        self._narrow = narrow and gpu.capability >= FP8_CAPABILITY
        self._block, four_bits = quantized[0].block if quantized else 0, self._kind in FOUR_BITS
        depth = max(32, 2 * self._block) if dtype.itemsize == 4 else 128 if self._narrow or four_bits else 64
        self._registers = None
        if self._block and gpu.capability < H100.capability:
            # Before Hopper, activations are held in registers too, and these would spill.
            depth, self._registers = min(depth, 64), 255
        self._depth = math.gcd(depth, self._group or depth)
        self.tiles: tuple[Tile, ...] = _FLOAT32 if dtype.itemsize == 4 else _TILES
        if self._narrow and self._group is None and gpu.capability == H100.capability:
            self.tiles = _HOPPER_FP8
        elif four_bits and len(weights) > 1 and dtype.itemsize == 2:
            self.tiles = _FOUR_BIT_EXPERTS

        def pack(target: Tensor) -> None:
            for expert, weight in enumerate(weights):
                target[expert] = self._pack(weight, store.device).view(target.dtype)

        def stack(tables: list[Tensor], transposed: bool = False) -> Tensor | None:
            if not tables:
                return None
            return store.keep(lambda: torch.stack([each.T if transposed else each for each in tables]))

        width = self._steps * self._depth // (2 if four_bits else 1)
        stored = dtype if self._kind is None else torch.uint8 if four_bits else FP8 if self._narrow else torch.int8
        self.qweight = store.fill((len(weights), self.outputs, width), stored, pack)
        self.scales = stack([each.scales for each in quantized], transposed=True)
        self._zeros = stack([each.zeros for each in quantized if each.zeros is not None], transposed=True)
        self._orders = stack([each.order for each in quantized if each.order is not None])
        blocks = [each.block_scales for each in quantized if each.block_scales is not None]
        self._block_scales = store.keep(lambda: torch.stack(list(map(self._by_step, blocks)))) if blocks else None

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._orders is not None:
            x = x.index_select(1, self._orders[0])
        tile = next(tile for tile in self.tiles if len(x) <= tile.max_rows)
        # Split-K: a small batch makes too few programs to keep memory busy, so each takes only some of the inputs.
        programs = -(-self.outputs // tile.columns) * tile.max_rows / tile.rows
        splits = max(1, min(int(2 * self._gpu.multiprocessors / programs), self._steps // 4, _MAX_SPLITS))
        out = x.new_empty((len(x), splits, self.outputs), dtype=torch.float32 if splits > 1 else self._dtype)
        self._launch(out, x, tile, -(-len(x) // tile.rows), bias, None, None)
        return sum_splits(out, self._dtype) if splits > 1 else out[:, 0]

    def multiply_grouped(self, x: Tensor, dispatch: Dispatch, bias: Tensor | None, weights: Tensor | None) -> Tensor:
        """`x` has a row for each token, or one for each pair. Nothing here depends on how the tokens were routed."""
        rows, experts = len(dispatch.topk_ids), len(self.qweight)
        if self._orders is not None:
            x = x[:, None].expand(-1, rows // len(x), -1).flatten(0, 1).gather(1, self._orders[dispatch.topk_ids])
        tile = next(tile for tile in self.tiles if rows <= tile.max_rows * (experts + dispatch.elsewhere))
        out = (x.new_zeros if dispatch.elsewhere else x.new_empty)((rows, 1, self.outputs))
        self._launch(out, x, tile, min(rows, rows // tile.rows + experts), bias, dispatch, weights)
        return out[:, 0]

    def rows(self, ids: Tensor) -> Tensor:
        assert self._kind == "int8", "only int8 rows can be read"
        assert self.scales is not None
        return (self.qweight[0, :, : self.inputs].index_select(0, ids) * self.scales[0, 0, ids, None]).to(self._dtype)

    @property
    def rowwise_fp8(self) -> bool:
        """Both operands are FP8, with one scale for each of their rows."""
        return self._narrow and self._group is None and self._orders is None

    @property
    def _steps(self) -> int:
        return -(-self._columns // self._depth)

    def _launch(
        self,
        out: Tensor,
        x: Tensor,
        tile: Tile,
        tiles: int,
        bias: Tensor | None,
        dispatch: Dispatch | None,
        topk_weights: Tensor | None,
    ) -> None:
        (rows, splits, _), x_scales = out.shape, None
        if self._narrow:
            x, x_scales = quantize_rows(x)
        step_bytes = self._depth * (tile.rows * x.itemsize + tile.columns * self.qweight.itemsize)
        stages = max(2, min(5, _SHARED_BYTES.get(self._gpu.capability, _MIN_SHARED_BYTES) // step_bytes))
        counts, pair_ids = (dispatch.counts, dispatch.pair_ids) if dispatch else (None, None)
        groups = 1 if self.scales is None else self.scales.shape[1]
        matmul.multiply[tiles * -(-self.outputs // tile.columns), splits](
            out, x, x_scales, self.qweight, self.scales, self._zeros, self._block_scales, bias,
            counts, pair_ids, topk_weights,
            rows, tiles, -(-self._steps // splits), self._columns, self.outputs, self.qweight.shape[2], groups,
            self._kind, self._group, self._block, rows // len(x), 1 if counts is None else len(counts),
            tile.rows, tile.columns, self._depth, **options(tile.warps, stages, self._registers),
        )  # fmt: skip

    def _pack(self, weight: Weight, device: torch.device) -> Tensor:
        values = weight.to(device, self._dtype) if isinstance(weight, Tensor) else weight.qweight.to(device)
        values = functional.pad(values, (0, self._steps * self._depth - self._columns))
        if self._kind in FOUR_BITS:
            low, high = values.reshape(len(values), -1, 2, self._depth // 2).unbind(2)
            return (low | high << 4).flatten(1)
        return values

    def _by_step(self, block_scales: Tensor) -> Tensor:
        """So that a tile's scales for half a step are adjacent."""
        padding = self._steps * self._depth // self._block - block_scales.shape[1]
        return functional.pad(block_scales, (0, padding)).reshape(self.outputs, self._steps, 2, -1).permute(1, 2, 0, 3)


@dataclass(frozen=True, slots=True)
class TritonQuantizedLinear:
    packed: PackedWeights
    bias: Tensor | None
    activation: Activation | None
    gated: bool

    def __call__(self, x: Tensor) -> Tensor:
        return apply_activation(self.packed.multiply(x, self.bias), self.activation, self.gated)

    def rows(self, ids: Tensor) -> Tensor:
        return self.packed.rows(ids)

    def warm_up(self, like: Tensor) -> None:
        """Compile for each size of tile now, so that no step waits for the compiler."""
        for tile in self.packed.tiles[:-1]:
            self(like.new_zeros((int(tile.max_rows) + 1, self.packed.inputs)))
        self(like.new_zeros((1, self.packed.inputs)))


def sum_splits(splits: Tensor, dtype: torch.dtype) -> Tensor:
    rows, count, width = splits.shape
    out = splits.new_empty((rows, width), dtype=dtype)
    matmul.sum_splits[rows, -(-width // _SUMMED_COLUMNS)](out, splits, width, count, _SUMMED_COLUMNS, **options(4))
    return out


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, scales = torch.empty_like(x, dtype=FP8), x.new_empty(rows, dtype=torch.float32)
    padded = 1 << (width - 1).bit_length()
    matmul.quantize_rows[(rows,)](out, scales, x, width, padded, **options(min(max(padded // 512, 1), 32)))
    return out, scales
