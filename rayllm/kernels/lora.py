"""LoRA's share of a linear layer, for a step in which each token has its own adapter or none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.interface import Activation
from rayllm.kernels.reference import activate

TILE = 16  # tokens of one adapter that a GPU multiplies together

# From `x` and the layer's own product, before its activation, to the layer's output. It may overwrite the product.
Lora = Callable[[Tensor, Tensor], Tensor]


class LoraWeights(NamedTuple):
    """A fused layer has a section, with matrices of its own, for each module. Slots have one stride in both."""

    down: Tensor  # [slots, sections, rank, in]
    up: Tensor  # [slots, rank, out], scaled
    ranks: Tensor  # [slots] int32: beyond this the matrices are zero
    sections: tuple[int, ...]  # their outputs


class LoraBatch(NamedTuple):
    """Two views of a step. Both are int32, and -1 is nothing."""

    slots: Tensor  # [any] of each token
    tiles: Tensor  # [any, 1 + TILE]: a slot, and tokens that use it


def tile_table(slots: NDArray[np.int32], tiles: int) -> NDArray[np.int32]:
    table, used = np.full((tiles, 1 + TILE), -1, np.int32), 0
    for slot in np.unique(slots[slots >= 0]):
        (tokens,) = (slots == slot).nonzero()
        own = table[used : (used := used + -(-len(tokens) // TILE))]
        own[:, 0], own[:, 1:].flat[: len(tokens)] = slot, tokens
    return table


@dataclass(frozen=True, slots=True)
class ReferenceLora:
    weights: LoraWeights
    batch: LoraBatch
    activation: Activation | None
    gated: bool

    def __call__(self, x: Tensor, product: Tensor) -> Tensor:
        (down, up, ranks, sections), slots = self.weights, self.batch.slots[: len(x)]
        for slot in slots.unique().tolist():
            if slot >= 0 and ranks[slot]:
                (tokens,) = torch.where(slots == slot)
                pairs = zip(down[slot], up[slot].split(list(sections), dim=1), strict=True)
                product[tokens] += torch.cat([x[tokens] @ first.T @ second for first, second in pairs], dim=1)
        return activate(product, self.activation, self.gated)
