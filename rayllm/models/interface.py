"""What the model runner needs from one rank's share of a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from rayllm.kernels.interface import Layers
from rayllm.protocol.cache import LayerSpec


class LayerCache(NamedTuple):
    pages: Tensor  # [blocks, page bytes] uint8, which layers of other groups share
    group: int  # which of a step's AttentionMetadata is this layer's


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def cache_specs(self) -> Sequence[LayerSpec]:
        """One for each layer that keeps anything of a sequence, and then those of its drafter, if it has one."""

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Two terms whose sum is the first layer's input. The second becomes the residual."""

    def bind(self, caches: Sequence[LayerCache], max_len: int, tick: Callable[[], None]) -> Layers:
        """Its layers, on this cache. On a stage before the last, they give the next one's residual.

         The cache comes later than the weights, because they decide its size.

        `tick` is called after each layer, which tells a long step from a hung one.
        """

    def head(self, hidden: Tensor) -> Tensor:
        """`[rows, vocab]` float32 logits, on every rank."""


class VisionEncoder(Protocol):
    modules_run: int  # which tells a long encoding from a hung one

    def encode(self, data: bytes) -> Tensor:
        """`[tokens, 1 + more, hidden]` on the host: what replaces each placeholder, and what later layers add to it."""

    def encode_largest(self) -> None:
        """To measure its memory."""
