"""What a mixer or an MLP declares, so that it can be sharded, checked, quantized, loaded and planned for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeVar

from rayllm.parallel.shard import Dim, Shard
from rayllm.protocol.cache import LayerSpec

if TYPE_CHECKING:
    from rayllm.models.loader.parts import PartLoader

Loaded = TypeVar("Loaded", covariant=True)


@dataclass(frozen=True, slots=True)
class WeightSpec:
    key: str  # under which a family's `WeightNames` give its name in a checkpoint
    rows: Sequence[Dim]  # sections that are stacked into one weight, such as queries, keys and values
    columns: Sequence[Dim] = ()  # the other dimensions: a linear layer's inputs, and none for a vector
    linear: bool = False  # tokens are multiplied by it, and a checkpoint may store it quantized
    quantized: bool = True  # a model's quantization covers it by default, if it is linear
    copies: int = 1  # such as one for each expert
    active: float = 1  # the copies that one token uses, on average
    first_copy: int = 0  # of those in the checkpoint
    optional: bool = False  # only the families that name it have it
    suffix: str = ".weight"  # empty for a bare parameter
    integer: bool = False  # it is stored as whole numbers, below 2**24


@dataclass(frozen=True, slots=True)
class PartSpec:
    """One rank's share of a part."""

    weights: Sequence[WeightSpec]
    max_ranks: int  # the heads or columns that ranks divide, since each needs one
    activation_width: int  # the values that it keeps alive for each token of a step
    cache: LayerSpec | None = None  # a mixer has one
    pair_flops: int = 0  # for each pair of a token and one in its context
    reduces: bool = False  # it sums over the ranks itself, so each has the whole output
    follows: bool = False  # it needs more of an earlier layer than its output, so no stage may begin with it


class Part(Protocol[Loaded]):
    def declare(self, hidden: Dim, shard: Shard) -> PartSpec: ...

    def load(self, loader: "PartLoader") -> Loaded:
        """A `Mixer` or an `Mlp` of `layers/block.py`. It must not keep `loader`, which holds the checkpoint open."""


class _Absent:
    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        return PartSpec(weights=(), max_ranks=sys.maxsize, activation_width=0)

    def load(self, loader: "PartLoader") -> NoReturn:
        raise AssertionError("an absent part has no block")


ABSENT = _Absent()  # the mixer of a layer that has only an MLP, or the MLP of one that has only a mixer
