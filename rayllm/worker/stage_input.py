"""What stands for the embedding on every stage of a pipeline but the first."""

import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.parallel.pipeline import Pipe


class StageInput:
    """Its buffer never moves, so graphs may read it."""

    def __init__(self, pipe: Pipe, kernels: Kernels, step_tokens: int, hidden_size: int) -> None:
        self._pipe = pipe
        self._buffer = torch.zeros((step_tokens, hidden_size), dtype=kernels.activation_dtype, device=kernels.device)

    def receive(self, tokens: int) -> None:
        self._pipe.receive(self._buffer[:tokens])

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        residual = self._buffer[: len(ids)]
        return torch.zeros_like(residual), residual.clone()
