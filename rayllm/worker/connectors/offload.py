"""Copies of KV blocks in host memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.worker.connectors.blocks import DeviceBlocks
from rayllm.worker.kv_memory import KVMemory

_SLAB_BYTES = 256 << 20  # a power of two, since torch rounds pinned allocations up to one

Copies = Sequence[tuple[int, int]]  # (device block, host block)


@dataclass(frozen=True, slots=True)
class HostConnector:
    places: Iterator[Tensor]

    def save(self, staged: Tensor) -> None:
        for block in staged:
            next(self.places).copy_(block, non_blocking=True)

    def load(self, staged: Tensor) -> None:
        for block in staged:
            block.copy_(next(self.places), non_blocking=True)


class HostBlocks:
    def __init__(self, blocks: DeviceBlocks, count: int, memory: KVMemory) -> None:
        self._blocks, self._per_slab = blocks, max(1, _SLAB_BYTES // blocks.block_bytes)
        if (space := memory.swap_space(count * blocks.block_bytes)) is not None:
            self._slabs = list(space.view(torch.int64).view(count, *blocks.shape).split(self._per_slab))
            return
        pinned = blocks.device.type == "cuda"  # pages that are not pinned cost nothing until they are written
        self._slabs = [
            torch.empty((min(self._per_slab, count - start), *blocks.shape), dtype=torch.int64, pin_memory=pinned)
            for start in range(0, count, self._per_slab)
        ]

    def swap(self, out: Copies, back: Copies) -> None:
        for copy, copies in (self._blocks.save, out), (self._blocks.load, back):
            if copies:
                places = (self._slabs[place // self._per_slab][place % self._per_slab] for _, place in copies)
                copy([block for block, _ in copies], HostConnector(places))
