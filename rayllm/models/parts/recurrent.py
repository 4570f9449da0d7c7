"""Mixers that keep a state of fixed size in place of keys and values: the gated delta rule, and Mamba-2.

Ranks divide the groups of value heads, so a rank's state, convolution and norm need nothing from another's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.models.parts.base import PartSpec, WeightSpec
from rayllm.parallel.shard import Dim, Shard, replicated
from rayllm.protocol.cache import StateSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rayllm.kernels.interface import AttentionMetadata, RecurrentInputs
    from rayllm.layers.block import Mixer, MixerForward
    from rayllm.layers.rotary import RotaryTables
    from rayllm.models.loader.parts import PartLoader


@dataclass(frozen=True, slots=True)
class GatedDelta:
    """`recurrent_in` gives the queries, keys, values and gate, and `recurrent_steps` gives beta and dt."""

    heads: RecurrentHeads
    by_group: bool = False  # as in Qwen3-Next, both give all of one group's outputs, and then the next group's

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        heads, groups = self.heads, shard.split(self.heads.groups)
        key, value, each = _dims(heads, shard)
        wide, narrow = [key, key, value, value], [each, each]
        if self.by_group:
            wide, narrow = ([groups.times(sum(dim.size for dim in dims) // groups.size)] for dims in (wide, narrow))
        own = [
            WeightSpec("recurrent_in", wide, [hidden], linear=True),
            WeightSpec("recurrent_steps", narrow, [hidden], linear=True, quantized=False),
            WeightSpec("recurrent_norm", [replicated(heads.value_size)]),
        ]
        return _declare(heads, hidden, shard, [key, key, value], own)

    def load(self, loader: PartLoader) -> Mixer:
        import torch

        from rayllm.kernels.interface import RecurrentInputs

        heads = _local(self.heads, loader.layout.shard)
        wide, narrow = loader.linear("recurrent_in"), loader.linear("recurrent_steps")
        sharers = heads.values // heads.groups

        def ordered(x: Tensor, sizes: list[int]) -> Tensor:
            if not self.by_group:
                return x
            order = torch.empty_like(x)
            targets = order.split([size * heads.groups for size in sizes], dim=1)
            for target, section in zip(targets, x.view(len(x), heads.groups, -1).split(sizes, dim=2), strict=True):
                target.view(section.shape).copy_(section)
            return order

        def project(x: Tensor) -> RecurrentInputs:
            projected = ordered(wide(x), [heads.key_size] * 2 + [sharers * heads.value_size] * 2)
            beta, dt = ordered(narrow(x), [sharers] * 2).chunk(2, dim=1)
            return RecurrentInputs(projected[:, : heads.channels], projected[:, heads.channels :], dt, beta)

        return _load(heads, loader, project, loader.tensor("recurrent_norm")[0].repeat(heads.values), None)


@dataclass(frozen=True, slots=True)
class Mamba2:
    """`recurrent_in` gives the gate, x, B, C and dt."""

    heads: RecurrentHeads

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        key, value, each = _dims(self.heads, shard)
        own = [
            WeightSpec("recurrent_in", [value, value, key, key, each], [hidden], linear=True),
            WeightSpec("recurrent_norm", [value]),
            WeightSpec("skips", [each], suffix=""),
        ]
        return _declare(self.heads, hidden, shard, [value, key, key], own)

    def load(self, loader: PartLoader) -> Mixer:
        from rayllm.kernels.interface import RecurrentInputs

        heads, linear = _local(self.heads, loader.layout.shard), loader.linear("recurrent_in")

        def project(x: Tensor) -> RecurrentInputs:
            gate, channels, dt = linear(x).split([heads.value_width, heads.channels, heads.values], dim=1)
            return RecurrentInputs(channels, gate, dt, None)

        return _load(heads, loader, project, loader.tensor("recurrent_norm")[0], loader.tensor("skips")[0])


def _local(heads: RecurrentHeads, shard: Shard) -> RecurrentHeads:
    groups = len(shard.split(heads.groups).local)
    return replace(heads, groups=groups, values=groups * heads.values // heads.groups)


def _dims(heads: RecurrentHeads, shard: Shard) -> tuple[Dim, Dim, Dim]:
    """Of the keys, of the values, and of what has one number for each value head."""
    groups = shard.split(heads.groups)
    each = groups.times(heads.values // heads.groups)
    return groups.times(heads.key_size), each.times(heads.value_size), each


def _declare(heads: RecurrentHeads, hidden: Dim, shard: Shard, channels: list[Dim], own: list[WeightSpec]) -> PartSpec:
    (_, value, each), local = _dims(heads, shard), _local(heads, shard)
    weights = [
        *own,
        WeightSpec("conv", channels, [replicated(1), replicated(heads.taps)]),
        *(WeightSpec(key, [each], suffix="") for key in ("log_rates", "dt_bias")),
        WeightSpec("recurrent_out", [hidden], [value], linear=True),
    ]
    return PartSpec(weights, heads.groups, 2 * local.channels + 4 * local.value_width, StateSpec(local.state_size))


def _load(
    heads: RecurrentHeads,
    loader: PartLoader,
    project: Callable[[Tensor], RecurrentInputs],
    gains: Tensor,
    skips: Tensor | None,
) -> Mixer:
    from rayllm.kernels.interface import RecurrentWeights

    (conv, bias), (log_rates, _), (dt_bias, _) = map(loader.tensor, ("conv", "log_rates", "dt_bias"))
    bias = conv.new_zeros(len(conv)) if bias is None else bias
    weights = RecurrentWeights(conv[:, 0].T, bias, log_rates.exp(), dt_bias, gains, skips)
    out, kernels, eps = loader.linear("recurrent_out"), loader.kernels, loader.layout.architecture.norm_eps

    def bind(pages: Tensor, tables: RotaryTables) -> MixerForward:
        recur = kernels.recurrence(heads, weights, eps, pages)

        def forward(x: Tensor, metadata: AttentionMetadata) -> Tensor:
            inputs = project(x)
            if metadata.states and metadata.states.keep:
                metadata.states.keep(recur, inputs)
            return out(recur(inputs, metadata))

        return forward

    return bind
