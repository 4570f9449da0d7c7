"""The one decoder that runs every family: a rank's share of the weights, and the forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, Layers, Linear, Norm
from rayllm.layers.block import Block, MixerBlock, MlpBlock, bind_layers
from rayllm.layers.embedding import Embedding, Head
from rayllm.layers.rotary import RotaryTables
from rayllm.models.architecture import Architecture
from rayllm.models.interface import LayerCache
from rayllm.models.layout import Layout, ShardedWeight
from rayllm.models.loader.parts import PartLoader
from rayllm.models.loader.source import WeightSource
from rayllm.models.lora.slots import AdapterSlots
from rayllm.models.parts.base import ABSENT
from rayllm.parallel.group import Group
from rayllm.protocol.cache import LayerSpec


@dataclass(frozen=True, slots=True)
class Decoder:
    vocab_size: int
    cache_specs: Sequence[LayerSpec]
    embedding: Embedding | None  # only the first stage has it, and only the last the `projection`
    positions: Linear | None
    layers: Sequence[Sequence[Block]]
    norm: Norm
    projection: Head | None
    taps: tuple[int, ...] = ()  # the layers whose inputs follow each final state, for an EAGLE-3 head

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.embedding is not None
        residual = self.embedding(ids)
        return torch.zeros_like(residual) if self.positions is None else self.positions.rows(positions), residual

    def bind(self, caches: Sequence[LayerCache], max_len: int, tick: Callable[[], None]) -> Layers:
        tables = RotaryTables(max_len, caches[0].pages.device)
        layers = bind_layers(self.layers, caches, tables)

        def forward(x: Tensor, residual: Tensor, metadata: Sequence[AttentionMetadata]) -> Tensor:
            tapped, images = [], metadata[0].images
            if images and images.coordinates is not None:
                tables.write(metadata[0].positions[images.indices].long(), images.coordinates, images.sections)
            for number, (first, *others) in enumerate(layers):
                x = first(x, residual, metadata)
                if number in self.taps:  # the first block's norm has left the layer's input in the residual
                    tapped += [residual.clone()] * self.taps.count(number)
                for block in others:
                    x = block(x, residual, metadata)
                if images and number < images.deepstack.shape[1]:
                    residual.index_add_(0, images.indices, images.deepstack[:, number])
                tick()
            normed = self.norm(x, residual)  # which leaves the last layer's whole output in the residual
            if self.projection is None:
                return residual
            return torch.cat([normed, *tapped], dim=1) if tapped else normed

        return forward

    def head(self, hidden: Tensor) -> Tensor:
        assert self.projection is not None
        return self.projection(hidden.chunk(1 + len(self.taps), dim=1)[0].contiguous() if self.taps else hidden)


def load_decoder(
    layout: Layout,
    weights: WeightSource,
    dtype: torch.dtype,
    kernels: Kernels,
    group: Group,
    loaded: Callable[[int], None],
    adapters: AdapterSlots | None = None,
) -> Decoder:
    """Streams one weight, or one layer's experts, at a time to the kernels. `loaded` hears how many layers are done."""
    model, loader = layout.architecture, partial(PartLoader, layout, weights, dtype, kernels, group=group)
    outer = loader(layout.outer)
    # The largest tensors go first, while there is most room for a passing second copy.
    embedding, head = _load_ends(outer, group)
    layers, after_last = load_layers(layout, partial(loader, adapters=adapters), group, loaded)
    return Decoder(
        model.vocab_size,
        layout.cache_specs(),
        embedding,
        outer.linear("positions") if "positions" in layout.outer else None,
        layers,
        after_last(outer.norm("norm")),
        head,
    )


def load_layers(
    layout: Layout,
    loader: Callable[[Mapping[str, ShardedWeight]], PartLoader],
    group: Group,
    loaded: Callable[[int], None],
) -> tuple[list[list[Block]], Callable[[Norm], Norm]]:
    """Their blocks, and what makes a norm fit to follow the last."""
    model = layout.architecture
    layers: list[list[Block]] = []
    after_last: Callable[[Norm], Norm] = Group().reducing  # the embedding is whole on every rank
    for number, spec, layer in zip(layout.own, layout.mlps, map(loader, layout.layers), strict=True):
        mixer, mlp = model.mixers[number], model.mlps[number]
        loaded(len(layers))
        layers.append([])
        if mixer is not ABSENT:
            layers[-1].append(MixerBlock(after_last(layer.norm("mixer_norm")), mixer.load(layer)))
            after_last = _after(layer, "mixer_out_norm", group)
        if mlp is not ABSENT:
            layers[-1].append(MlpBlock(after_last(layer.norm("mlp_norm")), mlp.load(layer)))
            after_last = _after_mlp(layer, Group() if spec.reduces else group)
    loaded(len(layers))
    return layers, after_last


def load_vocabulary(outer: PartLoader, group: Group) -> tuple[Embedding, Head]:
    """For a model that is not a pipeline."""
    embedding, head = _load_ends(outer, group)
    assert embedding is not None
    assert head is not None
    return embedding, head


def _load_ends(outer: PartLoader, group: Group) -> tuple[Embedding | None, Head | None]:
    layout, model = outer.layout, outer.layout.architecture
    tied = layout.last and outer.is_tied()
    table = outer.linear("embedding") if layout.first or tied else None
    head = (table if tied else outer.linear("head")) if layout.last else None
    scale = float(torch.tensor(model.embedding_scale, dtype=outer.dtype))  # rounded, as it was in training
    vocab = [shard.split(model.vocab_size).local for shard in model.shards(group.size)]
    embedding = Embedding(table, vocab[group.rank], group, scale) if table and layout.first else None
    return embedding, Head(head, tuple(map(len, vocab)), group, model.logit_cap) if head else None


def example_norm(model: Architecture, kernels: Kernels) -> tuple[Tensor, Norm]:
    """No rows of the model's width, and a norm of its kind, for `Group.tune`."""
    like = torch.empty((0, model.hidden_size), dtype=kernels.activation_dtype, device=kernels.device)
    gains = torch.linspace(0.5, 1.5, model.hidden_size)
    return like, kernels.norm(gains, gains if model.layer_norm else None, model.norm_eps, model.layer_norm)


def _after(layer: PartLoader, out_norm_key: str, group: Group) -> Callable[[Norm], Norm]:
    """Makes the norm that follows a mixer or an MLP sum the ranks' terms first."""
    if out_norm_key not in layer.weights:
        return group.reducing
    out_norm = layer.slice_norm(**{out_norm_key: 1})  # Gemma's, which comes between the sum and the residual
    return lambda norm: lambda x, residual: norm(out_norm(group.all_reduce(x)), residual)


def _after_mlp(layer: PartLoader, group: Group) -> Callable[[Norm], Norm]:
    after = _after(layer, "mlp_out_norm", group)
    if "layer_scale" not in layer.weights:
        return after
    scale = layer.tensor("layer_scale")[0].to(layer.kernels.device, layer.kernels.activation_dtype)
    return lambda norm: after(lambda x, residual: norm(x.mul_(scale), residual.mul_(scale)))
