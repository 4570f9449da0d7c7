"""The blocks of a layer on one rank: a mixer, which lets tokens see each other, and an MLP, each after a norm.

A block's input and its result are this rank's terms of a part's output, not yet summed or added to the residual. The
next norm does both as it reads, so that one kernel can do all three.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from rayllm.kernels.interface import AttentionMetadata, Norm
from rayllm.layers.rotary import RotaryTables

# A part maps [tokens, hidden] to its rank's term of the output. It should call only kernels: a CPU cannot replay a
# step that runs a torch operation between them.
Mlp = Callable[[Tensor], Tensor]
MixerForward = Callable[[Tensor, AttentionMetadata], Tensor]
Mixer = Callable[[Tensor, RotaryTables], MixerForward]  # takes its cache's pages, which are sized after loading
BlockForward = Callable[[Tensor, Tensor, Sequence[AttentionMetadata]], Tensor]  # of its input and the residual
Caches = Iterator[tuple[Tensor, int]]  # for each mixer in turn, its pages and the index of its metadata


@dataclass(frozen=True, slots=True)
class MixerBlock:
    norm: Norm
    mixer: Mixer

    def bind(self, caches: Caches, tables: RotaryTables) -> BlockForward:
        pages, group = next(caches)
        mixer = self.mixer(pages, tables)
        return lambda x, residual, metadata: mixer(self.norm(x, residual), metadata[group])


@dataclass(frozen=True, slots=True)
class MlpBlock:
    norm: Norm
    mlp: Mlp

    def bind(self, caches: Caches, tables: RotaryTables) -> BlockForward:
        return lambda x, residual, metadata: self.mlp(self.norm(x, residual))


Block = MixerBlock | MlpBlock


def bind_layers(
    layers: Sequence[Sequence[Block]], caches: Sequence[tuple[Tensor, int]], tables: RotaryTables
) -> list[list[BlockForward]]:
    unbound = iter(caches)
    return [[block.bind(unbound, tables) for block in blocks] for blocks in layers]
