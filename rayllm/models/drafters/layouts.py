"""The weights of EAGLE-3 heads and of a checkpoint's layers for multi-token prediction (MTP). It needs no torch."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from rayllm.models.architecture import Architecture
from rayllm.models.parts.base import Part, PartSpec, WeightSpec
from rayllm.parallel.shard import Dim, Shard, replicated
from rayllm.protocol.speculation import Method

if TYPE_CHECKING:
    from rayllm.layers.block import Mixer, Mlp
    from rayllm.models.loader.parts import PartLoader


@dataclass(frozen=True, slots=True)
class Mtp:
    """It shares the model's embedding and head."""

    method: ClassVar[Method] = "mtp"
    state_first: bool = False  # in the input of `fuse`, before the embedding

    def declare(self, hidden: Dim, shard: Shard) -> list[WeightSpec]:
        fuse = WeightSpec("fuse", [hidden], [replicated(2 * hidden.size)], linear=True, quantized=False)
        return [fuse, *(WeightSpec(key, [hidden]) for key in ("embedding_norm", "state_norm", "norm"))]


@dataclass(frozen=True, slots=True)
class Eagle3:
    """It reads the inputs of some of the model's layers, and predicts only the commoner tokens."""

    method: ClassVar[Method] = "eagle3"
    taps: tuple[int, ...]
    model_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    norm_before_residual: bool

    def declare(self, hidden: Dim, shard: Shard) -> list[WeightSpec]:
        tapped = replicated(len(self.taps) * self.model_hidden_size)
        own_embedding = hidden.size != self.model_hidden_size  # otherwise it was trained on the model's, frozen
        return [
            WeightSpec("fuse", [hidden], [tapped], linear=True, quantized=False),
            WeightSpec("head", [shard.split(self.draft_vocab_size)], [hidden], linear=True, quantized=False),
            *(WeightSpec(key, [hidden]) for key in ("state_norm", "norm")),
            *[WeightSpec("embedding", [shard.split(self.vocab_size)], [hidden])] * own_embedding,
            *[WeightSpec("id_offsets", [replicated(self.draft_vocab_size)], suffix="", integer=True)]
            * (self.draft_vocab_size < self.vocab_size),
        ]


@dataclass(frozen=True, slots=True)
class TwoInputs:
    """EAGLE-3's attention, which projects an embedding and a state side by side."""

    attention: Part["Mixer"]

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        spec, both = self.attention.declare(hidden, shard), [replicated(2 * hidden.size)]
        return replace(
            spec, weights=[replace(each, columns=both) if each.key == "qkv" else each for each in spec.weights]
        )

    def load(self, loader: "PartLoader") -> "Mixer":
        return self.attention.load(loader)


def with_mtp(
    model: Architecture,
    layer: tuple[Part["Mixer"], Part["Mlp"]],
    prefix: str,
    outer: dict[str, str],
    number: int = 0,
    state_first: bool = False,
) -> Architecture:
    """A checkpoint's first MTP layer, which drafts every token.

    Its names are those of the model's layers, with `prefix` in place of `model.layers.`. `outer` has the others.
    """

    def moved(name: str) -> str:
        return name.replace("model.layers.", prefix, 1)

    inner = {key: tuple(map(moved, names)) for key, names in model.names.modules.items() if "{}" in names[0]}
    names = replace(
        model.names,
        modules=inner | {key: (name,) for key, name in outer.items()},
        stacked={key: replace(stack, name=moved(stack.name)) for key, stack in model.names.stacked.items()},
        unused=(),
        # All but this layer's, and the copies of the embedding and the head that DeepSeek keeps in it.
        unneeded=(rf"^(?!.*{re.escape(model.names.bare(prefix))}{number}\.)", r"embed_tokens\.|shared_head\.head\."),
    )
    head = Mtp(state_first)
    own = replace(model, mixers=layer[:1], mlps=layer[1:], names=names, tied=False, first_layer=number, draft_head=head)
    return replace(model, mtp=own)
