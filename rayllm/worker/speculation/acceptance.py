"""Which drafts stand. It is all queued on the device, so the host never learns it before the step's output."""

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.worker.input_batch import Ints


def count_standing(kernels: Kernels, sampled: Tensor, drafted: Tensor, drafts: Ints) -> Tensor:
    """For each row, 1 and the number of its drafts that are accepted, as int32.

    A row has `1 + drafts` entries in `sampled`, and `drafted` has the draft for the position of each. A draft after
    which no token could be sampled is not accepted: if the text does get there, the next step fails as it would have.
    """
    accepted = (sampled[:-1] == drafted[:-1]) & (sampled[1:] >= 0)
    firsts, offsets = np.cumsum(1 + drafts) - 1 - drafts, np.arange(drafts.max())
    own = offsets < drafts[:, None]
    indices, own_drafts = kernels.upload(np.where(own, firsts[:, None] + offsets, 0), own.astype(np.int32))
    return (accepted.take(indices) * own_drafts).cumprod(dim=1).sum(dim=1, dtype=torch.int32).add_(1)
