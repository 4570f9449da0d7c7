"""The rows' tokens, lengths and block tables, which stay on the device. Sampled tokens are appended there."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, StepShape
from rayllm.protocol.cache import BLOCK_SIZE
from rayllm.protocol.step import SchedulerOutput
from rayllm.worker.input_batch import Ints, Spans
from rayllm.worker.state_tables import DeviceStateTables


class DeviceInputBatch:
    """Its tensors never move, so graphs may read them."""

    def __init__(
        self, kernels: Kernels, rows: int, max_len: int, groups: int, states: DeviceStateTables | None = None
    ) -> None:
        self._kernels, self._states = kernels, states
        device, self.max_len = kernels.device, max_len
        # A step that ends at max_len still samples a token.
        ids = torch.zeros(rows * (max_len + 1) + 1, dtype=torch.int32, device=device)
        self.tokens, self._following = ids[:-1].view(rows, -1), ids[1:].view(rows, -1)
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self._tables = torch.zeros((groups, rows, -(-max_len // BLOCK_SIZE)), dtype=torch.int32, device=device)
        self._order = torch.zeros((3, rows + 1), dtype=torch.int32, device=device)
        self.starts = self._order[2]  # of the step's sequences
        none = np.zeros(0, np.int32)
        self.set_order(Spans.of(none, none, none))

    def apply(self, step: SchedulerOutput) -> None:
        rows = len(self.tokens)
        self._write(self.tokens, [(each.row, 0, each.tokens) for each in step.admissions])
        self._write(
            self.tokens,
            [
                (row, start, (token,))
                for row, start, token in zip(step.rows, step.starts, step.first_tokens, strict=False)
            ],
        )
        self._write(self.lengths[:, None], [(each.row, 0, (len(each.tokens),)) for each in step.admissions])
        self._write(self._tables, [(each.group * rows + each.row, each.start, each.blocks) for each in step.new_blocks])
        if self._states:
            self._states.apply(step)

    def set_order(self, spans: Spans, offsets: Ints | int | None = None) -> None:
        """With `offsets`, no sequence starts after its true length plus its offset.

        The entries after the step's sequences are padding with no tokens, so a graph of any larger size may run.
        """
        count, order = len(spans.rows), np.zeros(self._order.shape, np.int32)
        order[0, :count], order[0, count:] = spans.query_starts[:-1], spans.query_starts[-1]
        order[1, :count], order[1, count:] = spans.rows, -1
        order[2, :count] = spans.starts
        if offsets is None:
            self._order.copy_(self._kernels.upload(order)[0])
            return
        bounds, shifts = self._kernels.upload(order, np.full(count, offsets, np.int32))
        self._order.copy_(bounds)
        self.starts[:count].clamp_(max=self.lengths.index_select(0, bounds[1, :count]).add_(shifts))

    def gather_following(self, shape: StepShape) -> tuple[Tensor, list[AttentionMetadata]]:
        """As `gather`, but each position has the token after its own."""
        return self._kernels.gather(self._order, self._following, self._tables, shape)

    def gather(self, shape: StepShape) -> tuple[Tensor, list[AttentionMetadata]]:
        ids, metadata = self._kernels.gather(self._order, self.tokens, self._tables, shape)
        if self._states:
            metadata += self._states.metadata(metadata[0], self._order[1, : shape.sequences])
        return ids, metadata

    def read(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Here and in `write`, `rows` is int64."""
        return self.tokens.view(-1).index_select(0, torch.add(positions, rows, alpha=self.tokens.shape[1]))

    def write(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self.tokens.view(-1).index_copy_(0, torch.add(positions, rows, alpha=self.tokens.shape[1]), tokens)

    def _write(self, table: Tensor, runs: list[tuple[int, int, tuple[int, ...]]]) -> None:
        """Each run is a row, the column where it starts, and its values."""
        if not runs:
            return
        width = table.shape[-1]
        rows, starts, counts = np.array([(row, start, len(values)) for row, start, values in runs], np.int64).T
        if (starts + counts > width).any():
            raise ValueError(f"A step writes past the {width} entries of a row.")
        indices = np.arange(counts.sum()) + np.repeat(rows * width + starts - counts.cumsum() + counts, counts)
        values = np.fromiter(chain.from_iterable(run[2] for run in runs), np.int32, len(indices))
        table.view(-1).index_copy_(0, *self._kernels.upload(indices, values))
