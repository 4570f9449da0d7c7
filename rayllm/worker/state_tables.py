"""Which blocks hold each row's recurrent state. Like the block tables, these stay on the device."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, StateTables
from rayllm.protocol.cache import KVPool
from rayllm.protocol.step import SchedulerOutput, StateRole
from rayllm.worker.speculation.rollback import StateRollback


class DeviceStateTables:
    """Its tensors never move, so graphs may read them. A row that no scheduler has admitted uses the scratch block."""

    def __init__(self, kernels: Kernels, rows: int, groups: int, pool: KVPool, verified_tokens: int = 0) -> None:
        self._kernels = kernels
        shape = groups, rows, len(StateRole), pool.state_blocks // groups
        self._blocks = torch.full(shape, pool.num_blocks, dtype=torch.int32, device=kernels.device)
        self._positions = torch.full(shape[1:3], -1, dtype=torch.int32, device=kernels.device)
        self.rollback = (
            StateRollback(kernels, self._positions, self._blocks, verified_tokens) if verified_tokens else None
        )

    def apply(self, step: SchedulerOutput) -> None:
        groups, _, roles, pages = self._blocks.shape
        positions = {each.row * roles + role: -1 for each in step.admissions for role in StateRole}
        positions |= {each.row * roles + each.role: each.position for each in step.state_blocks}
        if positions:
            entries, values = np.array(list(positions), np.int64), np.array(list(positions.values()), np.int32)
            self._positions.view(-1).index_copy_(0, *self._kernels.upload(entries, values))
        if given := [each for each in step.state_blocks if each.blocks]:
            entries = np.array([each.row * roles + each.role for each in given], np.int64)
            blocks = np.array([each.blocks for each in given], np.int32).reshape(len(given), groups, pages)
            self._blocks.flatten(1, 2).index_copy_(1, *self._kernels.upload(entries, blocks.swapaxes(0, 1).copy()))

    def metadata(self, step: AttentionMetadata, rows: Tensor) -> list[AttentionMetadata]:
        """One for each group of recurrent layers."""
        keepers = (partial(self.rollback.keep, group) if self.rollback else None for group in range(len(self._blocks)))
        tables = zip(self._blocks.unbind(), keepers, strict=True)
        return [replace(step, states=StateTables(rows, self._positions, *each)) for each in tables]
