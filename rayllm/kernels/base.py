"""Every operation that a worker runs, each with its reference implementation.

The CPU's and Triton's kernels are subclasses that override what they can do faster. So a new operation works on every
device once it is here, and a subclass that cannot take some shape passes it on to `super()`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels import latent, mkl, ngram, reference, transfer
from rayllm.kernels.interface import (
    Activation,
    Attention,
    AttentionMetadata,
    ExpertBiases,
    Experts,
    ExpertSpec,
    Forward,
    Heads,
    Linear,
    Norm,
    Recurrence,
    RecurrentWeights,
    Router,
    SliceNorm,
    StepShape,
)
from rayllm.kernels.lora import Lora, LoraBatch, LoraWeights, ReferenceLora
from rayllm.kernels.moe import Routing
from rayllm.kernels.quantized import Weight
from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.kernels.recurrent_reference import ReferenceRecurrence
from rayllm.kernels.sampling import Sampler
from rayllm.kernels.store import WeightStore


class Kernels:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        mkl.settle_dispatch()
        self.device = device
        # Most CPUs have no 16-bit arithmetic, so there torch is both faster and more accurate in float32.
        self.activation_dtype = self.cache_dtype = torch.float32 if device.type == "cpu" else dtype
        self.synchronizing: set[str] = set()  # operations in use that wait for the device, which no graph can hold
        self.notices: list[str] = []  # for the operator
        self.store = WeightStore(device)  # every tensor that is made from a matrix must come from here
        self.overrun_bytes = 0  # that attention may read past the end of its pages

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
    ) -> Linear:
        """`weight` is `[out, in]`, on the host or the device, already in the model's dtype. Any shape must work.

        Here and in `experts`, it may be only an outline: see `store.Read`.
        """
        bias = None if bias is None else self._place(bias, self.activation_dtype)
        return reference.ReferenceLinear(self.dense(weight), bias, activation, gated)

    def lora(self, weights: LoraWeights, batch: LoraBatch, activation: Activation | None, gated: bool) -> Lora:
        self.synchronizing.add("lora")
        return ReferenceLora(weights, batch, activation, gated)

    def dense(self, weight: Weight) -> Tensor:
        """The matrix on the device, unpacked, in `activation_dtype`."""
        return self.store.keep(lambda: weight if isinstance(weight, Tensor) else weight.dense(), self.activation_dtype)

    def float32_linear(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        """As `linear`, but the result is float32, and has never been rounded to 16 bits."""
        if self.activation_dtype == torch.float32:
            return self.linear(weight)
        matrix = self.dense(weight).T
        if self.device.type == "cuda":  # only there can torch widen the result without widening the inputs
            return lambda x: torch.mm(x, matrix, out_dtype=torch.float32)
        return lambda x: x.float() @ matrix.float()

    def router(self, routing: Routing, correction: Tensor | None = None, scales: Tensor | None = None) -> Router:
        """Both are `[experts]`. `correction` is added to the scores for choosing, and `scales` multiply the weights."""
        return reference.ReferenceRouter(routing, *self._place_optional(correction, scales))

    def experts(
        self, first: Sequence[Weight], second: Sequence[Weight], spec: ExpertSpec, biases: ExpertBiases = (None, None)
    ) -> Experts:
        """The weights in each sequence have one shape, format and size of group."""
        self.synchronizing.add("experts")
        matrices = (
            tuple(self.linear(weight, None if bias is None else bias[expert]) for expert, weight in enumerate(weights))
            for weights, bias in zip((first, second), map(self._keep_bias, biases), strict=True)
        )
        return reference.ReferenceExperts(spec, *matrices)

    def slice_norm(self, gains: Tensor, eps: float) -> SliceNorm:
        """`gains` is `[slices, size]`."""
        return reference.ReferenceSliceNorm(self._place(gains, torch.float32), eps)

    def norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Norm:
        """LayerNorm if `centred`, else RMSNorm."""
        bias = None if bias is None else self._place(bias, torch.float32)
        return reference.ReferenceNorm(self._place(weight, torch.float32), bias, eps, centred)

    def attention(
        self,
        heads: Heads,
        rotary: Tensor | None,
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        """`pages` come from `allocate`, and are laid out as the kernel likes.

        `rotary` is `[positions, n]` float32 on the device: cosines, then sines. It turns a head's first `n` values.
        `scales` is `[2, kv]`, for keys and then values. An FP8 cache holds each divided by its scale, which is 1 if
        none is given. Any other cache ignores them.
        `sinks` is `[query]`: a score that joins each head's softmax, for a value of zero.
        """
        self.synchronizing.add("attention")
        sinks = None if sinks is None else self._place(sinks, torch.float32)
        return reference.ReferenceAttention(heads, rotary, pages.view(self.cache_dtype), sinks)

    def latent_attention(
        self, heads: latent.LatentHeads, up: Tensor, rotary: Tensor, cache: Tensor
    ) -> latent.LatentAttention:
        """`up` is `[count, nope + value, rank]`, from `dense`. `cache` is `[slots, rank + rope]`, in `cache_dtype`."""
        self.synchronizing.add("latent attention")
        return latent.ReferenceLatentAttention(heads, up, rotary, cache)

    def indexer(self, heads: latent.IndexHeads, rotary: Tensor, cache: Tensor) -> latent.Indexer:
        """`cache` is `[slots, size]`, in `cache_dtype`."""
        self.synchronizing.add("indexer")
        return latent.ReferenceIndexer(heads, rotary, cache)

    def recurrence(self, heads: RecurrentHeads, weights: RecurrentWeights, eps: float, pages: Tensor) -> Recurrence:
        """`pages` come from `allocate`. `eps` is for the norm."""
        self.synchronizing.add("recurrence")
        return ReferenceRecurrence(heads, self._place_recurrent(weights), eps, pages)

    def allocate(self, num_blocks: int, page_bytes: int) -> Tensor:
        """`[num_blocks, page_bytes]` uint8 for the KV cache, uninitialised."""
        return torch.empty((num_blocks, page_bytes), dtype=torch.uint8, device=self.device)

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """The arrays on the device. They may be changed as soon as this returns."""
        return transfer.upload(self.device, *arrays)

    def gather(
        self, order: Tensor, tokens: Tensor, tables: Tensor, shape: StepShape
    ) -> tuple[Tensor, list[AttentionMetadata]]:
        """A step's token ids, and its metadata for each cache group.

        `tokens` is `[rows, any]` and `tables` is `[groups, rows, any]`. `order` is `[3, any]`: the sequences' query
        starts, their rows, and their first positions. All are int32.
        """
        return reference.gather(order, tokens, tables, shape)

    def sampler(self, real_tokens: int) -> Sampler:
        return Sampler(real_tokens)

    def look_up(self, tokens: Tensor, lengths: Tensor, lookup: ngram.Lookup) -> NDArray[np.int32]:
        """Write drafts after the rows' last tokens, and return how many of each row's are worth verifying.

        Where no n-gram is found, they repeat the last token, so that an earlier request's tokens are never computed.
        """
        return ngram.look_up(tokens, lengths, lookup)

    def capture(self, forward: Forward, largest: StepShape, progress: Callable[[int, int], None]) -> Forward:
        """The same forward pass, with less Python in small steps. `progress` hears (graphs done, graphs in all)."""
        return forward

    def _place(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(self.device, dtype).contiguous()

    def _place_optional(self, *vectors: Tensor | None) -> list[Tensor | None]:
        return [None if each is None else self._place(each, torch.float32) for each in vectors]

    def _place_recurrent(self, weights: RecurrentWeights) -> RecurrentWeights:
        return RecurrentWeights._make(self._place_optional(*weights))

    def _keep_bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else self.store.keep(lambda: bias, self.activation_dtype)
