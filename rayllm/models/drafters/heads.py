"""Trained heads: one decoder layer, whose first norm also mixes a token's embedding with the model's state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, Layers, Norm
from rayllm.layers.block import Block, bind_layers
from rayllm.layers.embedding import Embedding, Head
from rayllm.layers.rotary import RotaryTables
from rayllm.models.decoder import Decoder, load_layers
from rayllm.models.drafters.layouts import Eagle3, Mtp
from rayllm.models.interface import LayerCache
from rayllm.models.layout import Layout
from rayllm.models.loader.parts import PartLoader
from rayllm.models.loader.source import WeightSource
from rayllm.parallel.group import Group

_NEVER = -1e30  # the logit of a token that a head cannot draft. The sampler would refuse minus infinity


@dataclass(frozen=True, slots=True)
class DraftHead:
    hidden_size: int
    embedding: Embedding
    combine: Callable[[Tensor], Tensor]  # the model's output, as a state of the head's own
    blocks: Sequence[Block]
    finish: Norm  # gives the state from which it drafts, and which its next pass reads
    logits: Callable[[Tensor], Tensor]

    def bind(self, caches: Sequence[LayerCache], max_len: int, tick: Callable[[], None]) -> Layers:
        """Its layer takes the embeddings as `x`, and the states as the residual."""
        (blocks,) = bind_layers([self.blocks], caches, RotaryTables(max_len, caches[0].pages.device))

        def forward(x: Tensor, residual: Tensor, metadata: Sequence[AttentionMetadata]) -> Tensor:
            for block in blocks:
                x = block(x, residual, metadata)
            return self.finish(x, residual)

        return forward


def load_head(
    model: Decoder, layout: Layout, weights: WeightSource, dtype: torch.dtype, kernels: Kernels, group: Group
) -> tuple[Decoder, DraftHead]:
    """The model too, with the output that the head needs."""
    assert model.embedding is not None
    loader = partial(PartLoader, layout, weights, dtype, kernels, group=group)
    ((first, *others),), after_last = load_layers(layout, loader, group, lambda layers: None)
    outer, kind = loader(layout.outer), layout.architecture.draft_head
    state_norm, fuse, norm = _alone(outer.norm("state_norm")), outer.linear("fuse"), outer.norm("norm")
    size = layout.architecture.hidden_size

    if isinstance(kind, Mtp):
        embedding_norm = _alone(outer.norm("embedding_norm"))

        def mix(x: Tensor, residual: Tensor) -> Tensor:
            both = [embedding_norm(x), state_norm(residual)]
            return first.norm(fuse(torch.cat(both[::-1] if kind.state_first else both, dim=1)), residual.zero_())

        blocks = [replace(first, norm=mix), *others]
        return model, DraftHead(size, model.embedding, lambda hidden: hidden, blocks, after_last(norm), model.head)

    assert isinstance(kind, Eagle3)

    def side_by_side(x: Tensor, residual: Tensor) -> Tensor:
        state = state_norm(residual)
        if kind.norm_before_residual:
            residual.copy_(state)
        return torch.cat([_alone(first.norm)(x), state], dim=1)

    embedding, head = model.embedding, _eagle_3_head(kind, outer, group)
    if "embedding" in layout.outer:
        embedding = replace(embedding, table=outer.linear("embedding"), scale=1.0)
    return replace(model, taps=kind.taps), DraftHead(
        size,
        embedding,
        lambda hidden: fuse(hidden[:, kind.model_hidden_size :].contiguous()),
        [replace(first, norm=side_by_side), *others],
        after_last(lambda x, residual: residual.add_(x)),
        lambda state: head(_alone(norm)(state)),
    )


def _eagle_3_head(kind: Eagle3, outer: PartLoader, group: Group) -> Callable[[Tensor], Tensor]:
    shards = outer.layout.architecture.shards(group.size)
    head = Head(outer.linear("head"), tuple(len(each.split(kind.draft_vocab_size).local) for each in shards), group)
    if "id_offsets" not in outer.weights:
        return head
    offsets = outer.tensor("id_offsets")[0].long().cpu()
    ids = (torch.arange(len(offsets)) + offsets).clamp_(0, kind.vocab_size - 1).to(outer.kernels.device)

    def over_all_tokens(state: Tensor) -> Tensor:
        logits = head(state)
        return logits.new_full((len(logits), kind.vocab_size), _NEVER).index_copy_(1, ids, logits)

    return over_all_tokens


def _alone(norm: Norm) -> Callable[[Tensor], Tensor]:
    return lambda x: norm(x, torch.zeros_like(x))
