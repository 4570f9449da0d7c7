"""Recurrent state cannot be taken back, so a step that verifies drafts reads it and leaves it as it was.

Each recurrent layer's inputs are kept. Once it is known which tokens stand, the recurrences alone run again on those.
That costs no second copy of any state.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, Recurrence, RecurrentInputs, StateTables
from rayllm.protocol.step import READ_ONLY, StateRole
from rayllm.worker.input_batch import Spans


class StateRollback:
    def __init__(self, kernels: Kernels, positions: Tensor, blocks: Tensor, tokens: int) -> None:
        """`positions` and `blocks` are the state tables'. Drafts lie among a step's first `tokens`."""
        self._kernels, self._positions, self._blocks, self._tokens = kernels, positions, blocks, tokens
        self._kept: dict[Recurrence, tuple[int, Tensor, list[int]]] = {}  # its group, its inputs, and their widths

    def keep(self, group: int, recur: Recurrence, inputs: RecurrentInputs) -> None:
        """A graph may hold this, since the step before any capture has made the buffer."""
        parts = [each[: self._tokens] for each in (inputs.channels, inputs.dt, inputs.beta) if each is not None]
        if recur not in self._kept:
            widths = [each.shape[1] for each in parts]
            self._kept[recur] = group, parts[0].new_zeros((self._tokens, sum(widths))), [*widths, inputs.gate.shape[1]]
        torch.cat(parts, dim=1, out=self._kept[recur][1][: len(parts[0])])

    def protect(self, spans: Spans) -> None:
        """Before the step."""
        self._mark(self._kernels.upload(spans.rows[spans.drafts > 0].astype(np.int64))[0], READ_ONLY)

    def advance(self, spans: Spans, starts: Tensor, lengths: Tensor) -> None:
        """After it. `starts` are its sequences' true ones, and `lengths` are all rows'."""
        (places,) = spans.drafts.nonzero()
        tokens = int((1 + spans.drafts[places]).sum())
        rows, indices, firsts = self._kernels.upload(spans.rows[places], places, spans.query_starts[places])
        self._mark(rows.long(), 0)
        ends = lengths.index_select(0, rows) - 1
        query_starts = ends.new_zeros(len(places) + 1)
        torch.cumsum(ends - starts.index_select(0, indices), dim=0, dtype=torch.int32, out=query_starts[1:])
        # The tokens that stand, end to end. The rest is padding.
        numbers = torch.arange(tokens, dtype=torch.int32, device=ends.device)
        owners = torch.searchsorted(query_starts[1:], numbers, right=True).clamp_(max=len(places) - 1)
        sources = (firsts - query_starts[:-1]).index_select(0, owners).add_(numbers).clamp_(max=self._tokens - 1)
        step = AttentionMetadata(numbers, numbers, query_starts, ends, numbers, tokens, int(spans.ends.max()))
        for recur, (group, kept, (*widths, gate_width)) in self._kept.items():
            channels, dt, *beta = kept.index_select(0, sources).split(widths, dim=1)
            inputs = RecurrentInputs(channels, kept.new_zeros((tokens, gate_width)), dt, next(iter(beta), None))
            recur(inputs, replace(step, states=StateTables(rows, self._positions, self._blocks[group])))

    def _mark(self, rows: Tensor, position: int) -> None:
        self._positions[:, StateRole.WORKING].index_fill_(0, rows, position)
