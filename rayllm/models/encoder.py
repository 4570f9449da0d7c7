"""The encoder, in which every token sees its whole sequence. It uses the paged cache only within a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, Layers, Linear, Norm
from rayllm.layers.block import Mixer, Mlp
from rayllm.layers.embedding import Embedding
from rayllm.layers.rotary import RotaryTables
from rayllm.models.decoder import load_vocabulary
from rayllm.models.interface import LayerCache
from rayllm.models.layout import Layout
from rayllm.models.loader.parts import PartLoader
from rayllm.models.loader.source import WeightSource
from rayllm.models.lora.slots import AdapterSlots
from rayllm.parallel.group import Group
from rayllm.protocol.cache import LayerSpec


class _Layer(NamedTuple):
    mixer: Mixer
    mixer_norm: Norm
    mlp: Mlp
    mlp_norm: Norm


@dataclass(frozen=True, slots=True)
class Encoder:
    vocab_size: int
    cache_specs: Sequence[LayerSpec]
    embedding: Embedding
    positions: Linear
    first_position: int
    token_types: Tensor  # [types, hidden]
    norm: Norm
    layers: Sequence[_Layer]

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """An id is the token's, plus `vocab_size` times its type."""
        words, types = (
            self.embedding(ids % self.vocab_size),
            (ids // self.vocab_size).clamp_(max=len(self.token_types) - 1),
        )
        return self.positions.rows(positions + self.first_position), words.add_(self.token_types.index_select(0, types))

    def bind(self, caches: Sequence[LayerCache], max_len: int, tick: Callable[[], None]) -> Layers:
        tables = RotaryTables(max_len, self.token_types.device)
        mixers = [layer.mixer(pages, tables) for layer, (pages, _) in zip(self.layers, caches, strict=True)]

        def forward(x: Tensor, residual: Tensor, metadata: Sequence[AttentionMetadata]) -> Tensor:
            (step,), x = metadata, self.norm(x, residual)
            tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
            owners = torch.searchsorted(step.query_starts[1:-1], tokens, right=True)
            step = replace(step, lookahead=step.query_starts[1:].index_select(0, owners).sub_(tokens).sub_(1))
            for mixer, layer in zip(mixers, self.layers, strict=True):
                x = layer.mixer_norm(mixer(x, step), x)
                x = layer.mlp_norm(layer.mlp(x), x)
                tick()
            return x

        return forward

    def head(self, hidden: Tensor) -> NoReturn:
        raise ValueError("An encoder has no logits.")


def load_encoder(
    layout: Layout,
    weights: WeightSource,
    dtype: torch.dtype,
    kernels: Kernels,
    group: Group,
    loaded: Callable[[int], None],
    adapters: AdapterSlots | None = None,
) -> Encoder:
    model, loader = layout.architecture, partial(PartLoader, layout, weights, dtype, kernels)
    assert model.encoder is not None
    outer, layers = loader(layout.outer), list[_Layer]()
    embedding, _ = load_vocabulary(outer, group)
    for mixer, mlp, layer in zip(
        model.mixers, model.mlps, map(partial(loader, adapters=adapters), layout.layers), strict=True
    ):
        mixer_norm, mlp_norm = (group.reducing(layer.norm(key)) for key in ("mixer_out_norm", "mlp_out_norm"))
        layers.append(_Layer(mixer.load(layer), mixer_norm, mlp.load(layer), mlp_norm))
        loaded(len(layers))
    types = outer.tensor("token_types")[0].to(kernels.device, kernels.activation_dtype)
    positions = outer.linear("positions"), model.encoder.first_position
    return Encoder(model.vocab_size, layout.cache_specs(), embedding, *positions, types, outer.norm("norm"), layers)
