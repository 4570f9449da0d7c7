"""Which slice of which stored tensor a rank holds, and how much that is. Plain arithmetic, without torch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from operator import itemgetter

from rayllm.models.architecture import Architecture
from rayllm.models.parts.base import PartSpec, WeightSpec
from rayllm.models.quant.formats import Format
from rayllm.parallel.shard import Dim, Shard, replicated
from rayllm.protocol.cache import CacheSpec, LayerSpec, share_pages


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """Some rows of one stored module. Shapes and ranges speak of [out, in], however it is stored."""

    name: str
    shape: tuple[int, ...]  # of the whole weight: [out] for a norm
    rows: range


@dataclass(frozen=True, slots=True)
class ShardedWeight:
    """A rank's share of a declared weight: the rows of its slices, stacked."""

    spec: WeightSpec
    names: tuple[str, ...]  # with `{}` for the layer and the copy
    biased: bool
    transposed: bool
    layer: int
    copy: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(len(dim.local) for dim in self.spec.rows), *(len(dim.local) for dim in self.spec.columns)

    @property
    def num_parameters(self) -> int:
        return math.prod(self.shape) + self.biased * self.shape[0]

    @property
    def slices(self) -> list[TensorSlice]:
        """Sections that have one name are stored fused, one after another."""
        sections, columns = self.spec.rows, [dim.size for dim in self.spec.columns]
        names = self.names * len(sections) if len(self.names) == 1 else self.names
        slices = []
        for name, run in groupby(zip(names, sections, strict=True), key=itemgetter(0)):
            stored, dims = name.format(self.layer, self.copy), [dim for _, dim in run]
            *starts, total = accumulate((dim.size for dim in dims), initial=0)
            slices += [
                TensorSlice(stored, (total, *columns), range(start + dim.local.start, start + dim.local.stop))
                for start, dim in zip(starts, dims, strict=True)
            ]
        return slices

    def copies(self) -> Iterator["ShardedWeight"]:
        return (replace(self, copy=self.spec.first_copy + copy) for copy in range(self.spec.copies))


class Layout:
    def __init__(self, architecture: Architecture, shard: Shard, stage: int | None = None) -> None:
        """Without a `stage`, it has all the layers."""
        self.architecture, self.shard = architecture, shard
        ends = [0, *accumulate(architecture.stage_layers or (architecture.num_layers,))]
        self.own = own = range(ends[-1]) if stage is None else range(*ends[stage : stage + 2])
        self.first, self.last = own.start == 0, own.stop == architecture.num_layers
        hidden, vocab = replicated(architecture.hidden_size), shard.split(architecture.vocab_size)
        specs = {part: part.declare(hidden, shard) for part in {*architecture.mixers, *architecture.mlps}}
        self.mixers: list[PartSpec] = [specs[part] for part in architecture.mixers[own.start : own.stop]]
        self.mlps: list[PartSpec] = [specs[part] for part in architecture.mlps[own.start : own.stop]]
        self.num_heads = min(mixer.max_ranks for mixer in self.mixers)  # of the whole model
        scale = WeightSpec("layer_scale", [replicated(1)], optional=True, suffix="")  # on a layer's whole output
        self.layers = [
            self._named([*_with_norms("mixer", mixer, hidden), *_with_norms("mlp", mlp, hidden), scale], layer)
            for layer, (mixer, mlp) in enumerate(
                zip(self.mixers, self.mlps, strict=True), architecture.first_layer + own.start
            )
        ]
        encoder, one = architecture.encoder, replicated(1)
        positions = replicated(encoder.positions if encoder else architecture.max_positions)
        outer = [
            WeightSpec("embedding", [vocab], [hidden]),
            WeightSpec("positions", [positions], [hidden], optional=True),
            WeightSpec("norm", [hidden], optional=True),
            WeightSpec("head", [vocab], [hidden], linear=True, quantized=False),
            WeightSpec("token_types", [replicated(encoder.token_types if encoder else 0)], [hidden], optional=True),
            WeightSpec("pooler", [hidden], [hidden], optional=True),
            WeightSpec("classifier", [one], [hidden], optional=True),
        ]
        held = {"embedding": self.first or (self.last and architecture.tied), "positions": self.first}
        outer = [spec for spec in outer if held.get(spec.key, self.last)]
        head, drafter = architecture.draft_head, architecture.drafter
        self.outer = self._named(head.declare(hidden, shard) if head else outer)  # the weights that belong to no layer
        self.drafter: Layout | None = Layout(drafter, shard) if drafter else None

    def weights(self) -> Iterator[ShardedWeight]:
        """The first copy of each weight, which stands for them all. A tied head is the embedding, and is left out."""
        yield from (weight for key, weight in self.outer.items() if key != "head" or not self.architecture.tied)
        yield from (weight for layer in self.layers for weight in layer.values())

    def cache_specs(self) -> list[LayerSpec]:
        """Those of the model's layers, on whichever stage, and then its drafter's."""
        model = self.architecture
        specs = share_pages([_cache_specs(model, shard) for shard in model.shards(self.shard.ranks)], self.shard.rank)
        if self.first and self.last:
            return specs
        layers = (layer for layer, mixer in enumerate(Layout(model, self.shard).mixers) if mixer.cache)
        return [replace(spec, elsewhere=layer not in self.own) for layer, spec in zip(layers, specs, strict=True)]

    def whole(self) -> "Layout":
        """One that names every tensor of the checkpoint."""
        return Layout(self.architecture, Shard(0, 1) if self.shard.whole_experts else self.shard)

    def format(self, weight: ShardedWeight) -> Format | None:
        """How the settings and config.json say that the weight is quantized, if it is."""
        model, spec = self.architecture, weight.spec
        if model.quantization is None:
            return None
        is_head = spec.key == "head" or (spec.key == "embedding" and model.tied and model.quantization.at_load)
        if model.quantization.head if is_head else spec.linear and spec.quantized:
            return model.quantization.format(model.names.spellings(weight.slices[0].name))
        return None

    def size_bytes(self, weight: ShardedWeight, value_bytes: int) -> int:
        """Of one copy. `value_bytes` is for each value that is not quantized."""
        if quantized := self.format(weight):
            rows, columns = weight.shape
            return quantized.size_bytes(rows, columns, weight.spec.columns[0].size) + weight.biased * rows * value_bytes
        return weight.num_parameters * value_bytes

    def weight_bytes(self, value_bytes: int) -> int:
        """With its drafter's."""
        own = sum(weight.spec.copies * self.size_bytes(weight, value_bytes) for weight in self.weights())
        return own + (self.drafter.weight_bytes(value_bytes) if self.drafter else 0)

    def num_parameters(self) -> int:
        return sum(weight.spec.copies * weight.num_parameters for weight in self.weights())

    def _named(self, specs: Iterable[WeightSpec], layer: int = 0) -> dict[str, ShardedWeight]:
        names, biased = self.architecture.names, self.architecture.biased
        present = {spec.key: spec for spec in specs if spec.key in names.modules or not spec.optional}
        return {
            key: ShardedWeight(spec, names.modules[key], key in biased, key in names.transposed, layer)
            for key, spec in present.items()
        }


def rank_layouts(model: Architecture, ranks: int) -> list[Layout]:
    """Stage by stage, with `ranks` in each."""
    return [
        Layout(model, shard, stage) for stage in range(len(model.stage_layers) or 1) for shard in model.shards(ranks)
    ]


def _cache_specs(model: Architecture, shard: Shard) -> list[LayerSpec]:
    caches = {mixer: mixer.declare(replicated(model.hidden_size), shard).cache for mixer in set(model.mixers)}
    drafters = _cache_specs(model.drafter, shard) if model.drafter else []
    # A draft model may lag far behind, so it keeps the blocks that have left its window.
    whole = (replace(spec, window=None) if isinstance(spec, CacheSpec) else spec for spec in drafters)
    return [*(cache for mixer in model.mixers if (cache := caches[mixer])), *whole]


def _with_norms(role: str, part: PartSpec, hidden: Dim) -> list[WeightSpec]:
    """An absent part has none."""
    norms = [WeightSpec(key, [hidden], optional=True) for key in (f"{role}_norm", f"{role}_out_norm")]
    return [*part.weights, *norms] if part.weights else []
