"""From a step's final states to one vector for each sequence: its embedding, or its score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.models.loader.parts import PartLoader
from rayllm.pooling import Mode


@dataclass(frozen=True, slots=True)
class Pooler:
    """Any normalizing is left to the front end, which may have to shorten the vector first."""

    kernels: Kernels
    mode: Mode
    classify: Callable[[Tensor], Tensor] | None

    def __call__(self, hidden: Tensor, query_starts: NDArray[np.int32]) -> Tensor:
        """`[sequences, any]` float32. Only the last token's mode may be given a part of a sequence."""
        if self.mode in ("cls", "last"):
            tokens = query_starts[:-1] if self.mode == "cls" else query_starts[1:] - 1
            pooled = hidden.index_select(0, *self.kernels.upload(tokens))
        else:
            (offsets,) = self.kernels.upload(query_starts)
            kind = "max" if self.mode == "max" else "sum"
            pooled = torch.segment_reduce(hidden.float(), kind, offsets=offsets, unsafe=True)
            pooled /= offsets.diff()[:, None] ** {"max": 0.0, "mean": 1.0, "mean_sqrt_len": 0.5}[self.mode]
        return (self.classify(pooled.to(hidden.dtype)) if self.classify else pooled).float()


def load_pooler(outer: PartLoader) -> Pooler | None:
    if (pooling := outer.layout.architecture.pooling) is None:
        return None
    if pooling.task == "embed":
        return Pooler(outer.kernels, pooling.mode, None)
    classifier = outer.linear("classifier")
    if "pooler" not in outer.weights:
        return Pooler(outer.kernels, pooling.mode, classifier)
    dense = outer.linear("pooler")
    return Pooler(outer.kernels, pooling.mode, lambda x: classifier(dense(x).tanh_()))
