"""What the model runner needs from whatever makes drafts."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import StepShape
from rayllm.kernels.ngram import Lookup
from rayllm.protocol.speculation import Proposal
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.input_batch import InputBatch, Spans


class Proposer:
    """Of a model without speculation, and the base of the others. Every rank makes the same drafts."""

    def capture(self, largest: StepShape, progress: Callable[[int, int], None]) -> None:
        """As `ModelRunner.capture`."""

    def follow(self, hidden: Tensor, spans: Spans) -> None:
        """The model has computed this step, and its tokens have been sampled."""

    def propose(self, proposals: Sequence[Proposal]) -> None:
        """Write each row's drafts after its last token."""
        raise ValueError("A step asks for drafts, but the worker has no proposer.")

    def close(self) -> None:
        """Free whatever was captured."""


class NgramProposer(Proposer):
    def __init__(self, kernels: Kernels, batch: InputBatch, inputs: DeviceInputBatch, sizes: tuple[int, int]) -> None:
        self._kernels, self._batch, self._inputs, self._sizes = kernels, batch, inputs, sizes

    def propose(self, proposals: Sequence[Proposal]) -> None:
        rows, counts, _, _ = np.array(proposals, np.int32).T
        lookup = Lookup(rows, counts, *self._sizes)
        self._batch.proposed[rows] = self._kernels.look_up(self._inputs.tokens, self._inputs.lengths, lookup)
