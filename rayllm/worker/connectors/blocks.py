"""The interface of a connector, and the copies between it and the KV cache.

On a GPU they are queued on the current stream, so they keep their order and the host waits for none.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.transfer import upload

STAGED_BYTES = 32 << 20  # of blocks in passage at once; the device holds them twice over


class KVConnector(Protocol):
    """Blocks pass through it in order, some at a time, as `[blocks, pages, words]` int64 on the device.

    A block has all its pages end to end, so that it crosses a bus or a network as one large copy.
    """

    def save(self, staged: Tensor) -> None: ...

    def load(self, staged: Tensor) -> None:
        """Overwrite `staged` with the next blocks."""


class DeviceBlocks:
    def __init__(self, pages: list[Tensor], staged_bytes: int | None = None) -> None:
        self.pages, self._staged_bytes = pages, staged_bytes or STAGED_BYTES
        # Words are moved eight times as fast as bytes, and no value's type can change them.
        self._parts = [part.view(torch.int64) for part in pages]
        self.device, self.count = self._parts[0].device, len(self._parts[0])
        self.shape = len(self._parts), self._parts[0].shape[1]
        self.block_bytes = 8 * self.shape[0] * self.shape[1]

    def save(self, blocks: Sequence[int], connector: KVConnector) -> None:
        for index in self.passes(blocks):
            connector.save(torch.stack([part.index_select(0, index) for part in self._parts], dim=1))

    def load(self, blocks: Sequence[int], connector: KVConnector) -> None:
        for index in self.passes(blocks):
            self.write(index, self.stage(index, connector))

    def passes(self, blocks: Sequence[int]) -> Iterator[Tensor]:
        size = max(1, self._staged_bytes // self.block_bytes)
        for start in range(0, len(blocks), size):
            yield upload(self.device, np.array(blocks[start : start + size], np.int64))[0]

    def stage(self, index: Tensor, connector: KVConnector) -> Tensor:
        connector.load(staged := torch.empty((len(index), *self.shape), dtype=torch.int64, device=self.device))
        return staged

    def write(self, index: Tensor, staged: Tensor) -> None:
        for part, blocks in zip(self._parts, staged.unbind(1), strict=True):
            part.index_copy_(0, index, blocks)
