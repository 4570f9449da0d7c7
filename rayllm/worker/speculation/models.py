"""Proposers that run a model: a smaller one with the same tokens, or a head that was trained on this one's states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import Forward, Layers, StepShape
from rayllm.models.drafters.heads import DraftHead
from rayllm.models.interface import Model
from rayllm.protocol.speculation import Proposal
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.input_batch import InputBatch, Ints, Spans
from rayllm.worker.speculation.proposer import Proposer


@dataclass(frozen=True, slots=True)
class RunnerParts:
    """What a proposer shares with the runner."""

    kernels: Kernels
    batch: InputBatch
    inputs: DeviceInputBatch
    # From logits, their rows and the tokens that precede each. It has the noise that the model's own draw will have.
    sample: Callable[[Tensor, Ints, Tensor], Tensor]


class _ModelProposer(Proposer, ABC):
    """It drafts a token for all rows at a time. Those with the longest drafts come first, so the others drop out."""

    def __init__(self, parts: RunnerParts, forward: Forward, head: Callable[[Tensor], Tensor]) -> None:
        self._parts, self._forward, self._head = parts, forward, head

    def capture(self, largest: StepShape, progress: Callable[[int, int], None]) -> None:
        self._forward = self._parts.kernels.capture(self._forward, largest, progress)

    def close(self) -> None:
        self._forward.close()

    def propose(self, proposals: Sequence[Proposal]) -> None:
        ordered = sorted(proposals, key=lambda each: -each.tokens)
        rows, counts, behind, computes = np.array(ordered, np.int32).T
        self._parts.batch.proposed[rows] = counts
        hidden = self._first_states(rows, behind, computes)
        for depth in range(counts[0]):
            rows = rows[: np.count_nonzero(counts > depth)]
            hidden = self._next_states(rows, depth, hidden[: len(rows)]) if depth else hidden[: len(rows)]
            (indices,) = self._parts.kernels.upload(rows.astype(np.int64))
            positions = self._parts.inputs.lengths.index_select(0, indices).add_(depth)
            tokens = self._parts.sample(self._head(hidden), rows, positions)
            self._parts.inputs.write(indices, positions, tokens.clamp_(min=0))

    @abstractmethod
    def _first_states(self, rows: Ints, behind: Ints, computes: Ints) -> Tensor:
        """Those from which each row's first draft is drawn."""

    @abstractmethod
    def _next_states(self, rows: Ints, depth: int, before: Tensor) -> Tensor:
        """Those that follow `depth` drafts."""

    def _run(self, rows: Ints, offsets: Ints | int, counts: Ints | int) -> tuple[Tensor, Spans]:
        """Each row computes `counts` positions, from its length plus `offsets` on."""
        starts = self._parts.batch.lengths[rows] + offsets
        spans = Spans.of(rows, starts, starts + counts)
        self._parts.inputs.set_order(spans, offsets)
        return self._forward(spans.shape()), spans


class DraftModelProposer(_ModelProposer):
    def __init__(self, parts: RunnerParts, model: Model, layers: Layers) -> None:
        def embed(ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            return model.embed(ids.clamp(max=model.vocab_size - 1), positions)  # its padding may be shorter

        super().__init__(parts, Forward(parts.inputs.gather, embed, layers), model.head)

    def _first_states(self, rows: Ints, behind: Ints, computes: Ints) -> Tensor:
        hidden, spans = self._run(rows, -behind, computes)
        return hidden.index_select(0, *self._parts.kernels.upload(spans.query_starts[1:] - 1))

    def _next_states(self, rows: Ints, depth: int, before: Tensor) -> Tensor:
        return self._run(rows, depth - 1, 1)[0]


class DraftHeadProposer(_ModelProposer):
    """At a position, a head reads the state there and the token after it, and predicts the token after that.

    The model's states are gone after their step, so the head computes every step's tokens, drafting or not.
    """

    def __init__(self, parts: RunnerParts, head: DraftHead, layers: Layers, step_tokens: int) -> None:
        kernels, self._combine = parts.kernels, head.combine
        self._states = torch.zeros(
            (step_tokens, head.hidden_size), dtype=kernels.activation_dtype, device=kernels.device
        )

        def embed(ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            return head.embedding(ids), self._states[: len(ids)].clone()

        super().__init__(parts, Forward(parts.inputs.gather_following, embed, layers), head.logits)

    def follow(self, hidden: Tensor, spans: Spans) -> None:
        self._states[: len(hidden)].copy_(self._combine(hidden))
        self._followed = self._forward(spans.shape()), spans

    def _first_states(self, rows: Ints, behind: Ints, computes: Ints) -> Tensor:
        (hidden, spans), inputs = self._followed, self._parts.inputs
        place_of = dict(zip(spans.rows.tolist(), range(len(spans.rows)), strict=True))
        places = np.array([place_of[row] for row in rows.tolist()], np.int64)
        indices, places_there, firsts = self._parts.kernels.upload(rows, places, spans.query_starts[places] - 2)
        standing = inputs.lengths.index_select(0, indices) - inputs.starts.index_select(0, places_there)
        return hidden.index_select(0, standing.add_(firsts))

    def _next_states(self, rows: Ints, depth: int, before: Tensor) -> Tensor:
        self._states[: len(rows)].copy_(before)
        return self._run(rows, depth - 2, 1)[0]
