"""The shape of the KV cache, on which the driver, the workers and the planner must agree.

Layers are dealt into groups of equal size, and the layers of a group have one window. A block holds some tokens for
all the layers of one group, so every block has the same size and all groups draw on one pool. A sequence has a block
table for each group, and in a group with a window it gives back the blocks that no later token can see.

A block has a page for each layer of its group. Where layers keep different amounts of a token, the smaller share pages.

Layers with recurrent state are dealt into groups of the same size, and draw on the same pool. A state does not grow
with its sequence: it fills a fixed number of blocks for each of those groups.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

BLOCK_SIZE = 16  # tokens
MAX_GROUPS = 12  # each costs the driver a block table for each sequence
STATE_VALUE_BYTES = 4  # rounding errors in a state add up over a sequence, so it is always float32


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What one layer keeps of a sequence, on one rank."""

    kv_heads: int
    head_size: int
    window: int | None = None  # a token sees this many positions, its own included
    latent: bool = False  # a head keeps one row for each token, which serves as both its key and its value
    sharers: int = 1  # how many such layers fill one page, which is the same on every rank
    elsewhere: bool = False  # the layer is another stage's

    def page_bytes(self, value_bytes: int) -> int:
        """This layer's share of a block."""
        return (1 if self.latent else 2) * BLOCK_SIZE * self.kv_heads * self.head_size * value_bytes


@dataclass(frozen=True, slots=True)
class StateSpec:
    """What one recurrent layer keeps of a sequence, on one rank."""

    size: int  # values
    elsewhere: bool = False

    @property
    def size_bytes(self) -> int:
        return self.size * STATE_VALUE_BYTES


LayerSpec = CacheSpec | StateSpec


@dataclass(frozen=True, slots=True)
class CacheGroup:
    window: int | None
    layers: tuple[int, ...]  # in the order of their pages
    sharers: int = 1

    @property
    def pages(self) -> int:
        return -(-len(self.layers) // self.sharers)


def share_pages(ranks: Sequence[Sequence[LayerSpec]], rank: int) -> list[LayerSpec]:
    """One rank's layers, each with as many sharers as fit in a page on every rank."""
    sizes = [page_bytes(specs, 1) for specs in ranks]

    def shared(layer: int, own: CacheSpec) -> CacheSpec:
        fit = (size // page_bytes([specs[layer]], 1) for size, specs in zip(sizes, ranks, strict=True))
        return replace(own, sharers=min(fit))

    return [shared(layer, own) if isinstance(own, CacheSpec) else own for layer, own in enumerate(ranks[rank])]


def group_layers(specs: Sequence[LayerSpec]) -> list[CacheGroup]:
    """Those with keys and values. Every stage of a pipeline has the whole model's groups, with its own layers."""
    groups = _whole_groups(specs)
    if not any(spec.elsewhere for spec in specs):
        return groups
    kinds = (list(kind) for _, kind in groupby(groups, lambda group: (group.window, group.sharers)))
    return [
        replace(kind[0], layers=layers)
        for kind in kinds
        for layers in _dealt_again([each.layers for each in kind], specs)
    ]


def _dealt_again(groups: list[tuple[int, ...]], specs: Sequence[LayerSpec]) -> list[tuple[int, ...]]:
    """This stage's layers, evenly over as many groups, since the largest group sets the size of its blocks."""
    own = [layer for layers in groups for layer in layers if not specs[layer].elsewhere]
    return [tuple(own[first :: len(groups)]) for first in range(len(groups))]


def _whole_groups(specs: Sequence[LayerSpec]) -> list[CacheGroup]:
    """Each kind's last group may be short, so the size that wastes least is chosen."""
    kinds: dict[tuple[int | None, int], list[int]] = {}
    for layer, spec in enumerate(specs):
        if not isinstance(spec, StateSpec):
            kinds.setdefault((spec.window, spec.sharers), []).append(layer)
    needed = [len(layers) / sharers for (_, sharers), layers in kinds.items()]  # pages

    def badness(size: int) -> tuple[int, float, int]:
        groups = [math.ceil(pages / size) for pages in needed]
        padding = max(count * size / pages for count, pages in zip(groups, needed, strict=True))
        return max(sum(groups), MAX_GROUPS), padding, sum(groups)

    size = min(range(1, len(specs) + 1), key=badness)
    return [
        CacheGroup(window, tuple(layers[start : start + size * sharers]), sharers)
        for (window, sharers), layers in kinds.items()
        for start in range(0, len(layers), size * sharers)
    ]


def group_states(specs: Sequence[LayerSpec]) -> list[tuple[int, ...]]:
    """The layers with recurrent state. The i-th layer of every group has the i-th page of a block."""
    layers = [layer for layer, spec in enumerate(specs) if isinstance(spec, StateSpec)]
    size = max(group.pages for group in _whole_groups(specs))
    groups = [tuple(layers[start : start + size]) for start in range(0, len(layers), size)]
    return _dealt_again(groups, specs) if any(spec.elsewhere for spec in specs) else groups


def block_pages(specs: Sequence[LayerSpec]) -> int:
    return max(*(group.pages for group in group_layers(specs)), *map(len, group_states(specs)), 1)


def page_bytes(specs: Sequence[LayerSpec], value_bytes: int) -> int:
    return max(spec.page_bytes(value_bytes) for spec in specs if not isinstance(spec, StateSpec))


def block_bytes(specs: Sequence[LayerSpec], value_bytes: int) -> int:
    return block_pages(specs) * page_bytes(specs, value_bytes)


def state_blocks(specs: Sequence[LayerSpec], value_bytes: int) -> int:
    """The blocks that hold one sequence's recurrent state."""
    largest = max((spec.size_bytes for spec in specs if isinstance(spec, StateSpec)), default=0)
    return len(group_states(specs)) * -(-largest // page_bytes(specs, value_bytes))


@dataclass(frozen=True, slots=True)
class KVPool:
    num_blocks: int = 0
    block_size: int = BLOCK_SIZE
    windows: tuple[int | None, ...] = (None,)  # one for each group
    num_host_blocks: int = 0  # that `swap_space` holds
    state_blocks: int = 0  # that hold one recurrent state, if the model has layers that keep one
    checkpoint_interval: int = 256  # tokens, and a multiple of `block_size`

    @property
    def usable_blocks(self) -> int:
        """Those that sequences may hold. The rest are room for a checkpoint of their state."""
        return self.num_blocks - self.state_blocks

    @property
    def tokens(self) -> int:
        """How many it holds for every layer. Sequences that have outgrown a window come to more than this."""
        return self.num_blocks // len(self.windows) * self.block_size

    def blocks_for(self, tokens: int, chunk: int = 1) -> int:
        """The most blocks that a sequence of `tokens` holds, if a step computes no more than `chunk` of them."""
        whole, total = -(-tokens // self.block_size), self.state_blocks
        for window in self.windows:
            # A step reads `window + chunk - 1` positions, of which the first may be the last of its block.
            total += whole if window is None else min(whole, 1 + -(-(window + chunk - 2) // self.block_size))
        return total

    def holds(self, length: int, chunk: int = 1) -> int:
        """How many sequences of this length fit, while one of them computes a `chunk`. A lone one can take less."""
        each = self.blocks_for(length)
        return max(int(each <= self.usable_blocks), 1 + (self.usable_blocks - self.blocks_for(length, chunk)) // each)

    def longest(self, limit: int, chunk: int) -> int:
        """The length, up to `limit`, of the longest sequence that fits."""
        return bisect_right(range(1, limit + 1), self.usable_blocks, key=lambda each: self.blocks_for(each, chunk))
