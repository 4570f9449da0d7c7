"""What the one decoder needs to know about a model, whatever its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rayllm.models.parts.base import Part
from rayllm.models.quant.formats import Quantization
from rayllm.parallel.shard import Shard
from rayllm.pooling import Pooling
from rayllm.protocol.step import Together
from rayllm.vision import Vision

if TYPE_CHECKING:
    from rayllm.layers.block import Mixer, Mlp
    from rayllm.models.drafters.layouts import Eagle3, Mtp
    from rayllm.models.interface import Model


@dataclass(frozen=True, slots=True)
class Stacked:
    """One tensor, `[experts, out, in]`, that may stand for a weight of every expert. Its bias ends in `_bias`."""

    name: str  # in full, with `{}` for the layer
    transposed: bool | None = False  # it is [experts, in, out]; None if only its shape tells
    interleaved: bool = False  # the rows of the gate and of the up projection alternate


@dataclass(frozen=True, slots=True)
class WeightNames:
    """A checkpoint's name for each `WeightSpec.key`.

    A name leaves out `.weight` and `.bias`. Its first `{}` is the layer's number, and a second is the expert's.
    """

    modules: Mapping[str, tuple[str, ...]]  # a name for each section of a weight, or one if they are stored fused
    prefixes: tuple[str, ...]  # a checkpoint's names may begin with any of these, or with none; longest first
    ignored: tuple[str, ...] = ()  # endings of buffers that hold nothing learned
    unused: tuple[str, ...] = ()  # beginnings of modules that text does not pass through
    transposed: frozenset[str] = frozenset()  # the keys of weights that are stored as [in, out]
    stacked: Mapping[str, Stacked] = field(default_factory=dict)  # by key; `modules` names each expert's sections too
    unneeded: tuple[str, ...] = ()  # patterns of other tensors that a checkpoint may hold

    def bare(self, name: str) -> str:
        return name.removeprefix(next((prefix for prefix in self.prefixes if name.startswith(prefix)), ""))

    def spellings(self, name: str) -> list[str]:
        return [prefix + self.bare(name) for prefix in (*self.prefixes, "")]


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    positions: int  # that have an embedding
    first_position: int
    token_types: int


@dataclass(frozen=True, slots=True)
class Architecture:
    vocab_size: int
    max_positions: int
    hidden_size: int
    mixers: tuple[Part["Mixer"], ...]  # one for each layer
    mlps: tuple[Part["Mlp"], ...]
    norm_eps: float
    tied: bool  # the embedding is also the head
    dtype: str | None  # as config.json declares it
    names: WeightNames
    biased: frozenset[str] = frozenset()  # the keys of weights that have a bias
    layer_norm: bool = False  # otherwise RMSNorm
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # a logit becomes `cap * tanh(logit / cap)`
    overflows_float16: bool = False  # its activations do
    quantization: Quantization | None = None
    load: Callable[..., "Model"] | None = None  # in place of `load_decoder`, for a model that is not the one decoder
    mtp: "Architecture | None" = (
        None  # the checkpoint's own head for drafting tokens, which is loaded only as `drafter`
    )
    drafter: "Architecture | None" = None  # what `speculative_config` chose, unless that is n-gram lookup
    draft_head: "Mtp | Eagle3 | None" = None  # if this is such a head. It declares the weights that belong to no layer
    first_layer: int = 0  # its number in the checkpoint
    encoder: EncoderSpec | None = None  # if it is one, and not a decoder
    pooling: Pooling | None = None  # if it embeds or scores, and does not generate
    vision: Vision | None = None  # if it is served with its vision tower
    stage_layers: tuple[int, ...] = ()  # how many each stage has, if it is a pipeline
    whole_experts: bool = False  # ranks divide the experts, and not each expert's columns

    @property
    def together(self) -> Together:
        if self.pooling and (self.encoder or self.pooling.mode != "last"):
            return "prompts"
        return "images" if self.vision and self.vision.bidirectional_tokens else "nothing"

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    def shards(self, ranks: int) -> list[Shard]:
        return [Shard(rank, ranks, self.whole_experts) for rank in range(ranks)]
