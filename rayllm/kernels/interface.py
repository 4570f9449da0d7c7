"""The operations that `Kernels` makes, and their arguments.

Each operation is an object that owns its weights, in whatever layout suits it, so that a call does no set-up.
Activations are contiguous `[tokens, width]` tensors of the kernels' `activation_dtype`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from rayllm.kernels.moe import ClampedSwiGlu
from rayllm.kernels.temperature import Temperature

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]


class StateTables(NamedTuple):
    """Where sequences' recurrent states are, for one group of layers. `StateRole` says how a step uses each."""

    rows: Tensor  # [sequences] int32, into the other two
    positions: Tensor  # [rows, roles] int32
    blocks: Tensor  # [rows, roles, pages] int32, contiguous: a state's values fill these pages in order
    keep: "Callable[[Recurrence, RecurrentInputs], None] | None" = None  # is given each layer's inputs, to run it again


class ImageTokens(NamedTuple):
    """A step's placeholders."""

    indices: Tensor  # [placeholders] int64, among the step's tokens
    deepstack: Tensor  # [placeholders, layers, hidden]: added to their states after each of the first layers
    coordinates: Tensor | None  # [placeholders, 3] int64, under M-RoPE. Their `positions` are then spare table rows
    sections: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """One step, for one cache group. Sequences lie end to end, prefilling and decoding ones in any order."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int64: block * BLOCK_SIZE + offset, where the token's key and value go
    query_starts: Tensor  # [sequences + 1] int32: sequence i owns tokens query_starts[i]:query_starts[i + 1]
    context_lens: Tensor  # [sequences] int32, this step's tokens included
    block_tables: Tensor  # [sequences, width] int32, contiguous; entries that no query can see mean nothing
    max_query_len: int
    max_context_len: int  # under a graph, these two are only upper bounds
    spans: Sequence[tuple[int, int]] = ()  # each sequence's (query_len, context_len); empty under a graph
    states: StateTables | None = None  # a group of recurrent layers has these, and no slots or block tables of its own
    # [tokens] int32: how many later tokens of this step each one sees. The last one seen never falls within a sequence.
    lookahead: Tensor | None = None
    images: ImageTokens | None = None


@dataclass(frozen=True, slots=True)
class Heads:
    """One rank's attention heads. Query head `h` reads KV head `h // (query // kv)`."""

    query: int
    kv: int
    size: int
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it
    interleaved: bool = False  # rope turns neighbours together, and not one value from each half
    temperature: Temperature | None = None


@dataclass(frozen=True, slots=True)
class ExpertSpec:
    """What each expert's MLP computes, besides its two matmuls."""

    top_k: int  # the experts that a token uses
    activation: Activation | ClampedSwiGlu
    gated: bool = True
    weight_inputs: bool = False  # a token's weight multiplies an expert's input, not its output; never with biases
    elsewhere: int = 0  # experts that other ranks hold. If there are any, an id of -1 stands for one, and adds nothing


# Of the experts' first and second matrices: `[experts, out]`. Like the matrices, they may be only outlines.
ExpertBiases = tuple[Tensor | None, Tensor | None]


class RecurrentWeights(NamedTuple):
    """In float32, for the layer that `RecurrentHeads` describes."""

    conv: Tensor  # [taps, channels], the oldest position's first
    conv_bias: Tensor  # [channels]
    rates: Tensor  # [value heads], as are the next and the last
    dt_bias: Tensor
    gains: Tensor  # [value width], of the norm
    skips: Tensor | None  # Mamba-2's


class RecurrentInputs(NamedTuple):
    """Each is `[tokens, any]`, and may be some columns of a wider tensor."""

    channels: Tensor  # before the convolution
    gate: Tensor  # before its SiLU
    dt: Tensor  # one for each value head
    beta: Tensor | None  # the delta rule's, with the strides of `dt`


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """`activation(x @ weight.T + bias)`; if gated, `activation(first half) * second half`. A new tensor."""

    def rows(self, ids: Tensor) -> Tensor:
        """`weight[ids]` as activations, so that one copy of a tied embedding serves both ends. `ids` is int32.

        Of quantized weights, only int8 with one scale for each row supports this.
        """


class Router(Protocol):
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. `logits`, `[tokens, experts]`, may be NaN, and float32."""


class Experts(Protocol):
    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts, as a new tensor.

        `ids` is int32 and `weights` is float32, both `[tokens, top_k]` and contiguous. Every id must be an expert's,
        unless `ExpertSpec.elsewhere` allows -1.
        """


class Norm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum as a new tensor."""


class SliceNorm(Protocol):
    def __call__(self, x: Tensor) -> None:
        """In place, apply RMSNorm to each of a row's first slices, such as its query and key heads."""


class Attention(Protocol):
    """One layer's attention, on its pages of the KV cache. It is causal, except for the batch's `lookahead`."""

    def __call__(self, qkv: Tensor, batch: AttentionMetadata) -> Tensor:
        """Rotate, store the keys and values, and attend. May overwrite `qkv`.

        `qkv` is `[tokens, (query + 2 * kv) * size]`; the result is `[tokens, query * size]`. A slot that no
        query can see may hold anything, NaN included, and must not reach the result.
        """


class Recurrence(Protocol):
    """One recurrent layer between its projections, on its pages of the KV cache."""

    def __call__(self, inputs: RecurrentInputs, batch: AttentionMetadata) -> Tensor:
        """Advance each sequence's state, and write any checkpoint that is due. Returns `[tokens, value width]`.

        A working state whose position is `READ_ONLY` stays as it was. Tokens after the last sequence's are padding.
        """


class StepShape(NamedTuple):
    sequences: int
    tokens: int
    max_query_len: int
    max_context_len: int
    spans: Sequence[tuple[int, int]] = ()  # as in AttentionMetadata


# All of a model's layers: from `x`, the residual and each cache group's metadata, to the final states.
Layers = Callable[[Tensor, Tensor, Sequence[AttentionMetadata]], Tensor]


@dataclass
class Forward:
    """A model's pass over the step that the runner has laid out on the device."""

    gather: Callable[[StepShape], tuple[Tensor, list[AttentionMetadata]]]
    embed: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    layers: Layers

    def __call__(self, shape: StepShape) -> Tensor:
        """`[tokens, hidden]` final states, which are valid until the next call."""
        ids, metadata = self.gather(shape)
        return self.layers(*self.embed(ids, metadata[0].positions), metadata)

    def close(self) -> None:
        """Free whatever was captured."""
