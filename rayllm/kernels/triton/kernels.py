"""The Triton kernels behind the common interface.

A warm-up of one batch that prefills and one that decodes, of any sizes, compiles all that a model will use, except
for matmuls whose tiles depend on the number of rows. Those are warmed up as they are created.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from rayllm.errors import ConfigError
from rayllm.kernels.autotune import Autotuner
from rayllm.kernels.base import Kernels
from rayllm.kernels.graphs import Graphs
from rayllm.kernels.interface import (
    Activation,
    Attention,
    AttentionMetadata,
    ExpertBiases,
    ExpertSpec,
    Forward,
    Heads,
    Linear,
    Recurrence,
    RecurrentWeights,
    StepShape,
)
from rayllm.kernels.latent import Indexer, IndexHeads, LatentAttention, LatentHeads
from rayllm.kernels.lora import Lora, LoraBatch, LoraWeights
from rayllm.kernels.moe import Routing
from rayllm.kernels.ngram import Lookup
from rayllm.kernels.quantized import Weight
from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.kernels.triton.attention import TritonAttention
from rayllm.kernels.triton.experts import TritonExperts, TritonRouter
from rayllm.kernels.triton.indexer import TritonIndexer
from rayllm.kernels.triton.inputs import gather_inputs
from rayllm.kernels.triton.latent import TritonLatentAttention
from rayllm.kernels.triton.linear import TritonLinear, activate
from rayllm.kernels.triton.lora import TritonLora
from rayllm.kernels.triton.ngram import look_up
from rayllm.kernels.triton.norm import TritonNorm, TritonSliceNorm
from rayllm.kernels.triton.quantized import PackedWeights, TritonQuantizedLinear
from rayllm.kernels.triton.recurrence import TritonRecurrence
from rayllm.kernels.triton.sampling import TritonSampler
from rayllm.kernels.triton.tiles import A100, FP8, FP8_CAPABILITY, H100, MAX_HEAD_SIZE, Gpu
from rayllm.kernels.triton.vendor import VendorKernels

Tiled = TypeVar("Tiled", TritonQuantizedLinear, TritonExperts, TritonLatentAttention)


class TritonKernels(Kernels):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, fp8_cache: bool = False, autotuner: Autotuner | None = None
    ) -> None:
        """With an `autotuner`, torch's kernels replace ours where they are faster."""
        super().__init__(device, dtype)
        self._vendor = None
        if autotuner:
            self._vendor, self.notices = VendorKernels(autotuner, device, dtype), autotuner.report
        self.activation_dtype = dtype
        self.cache_dtype = FP8 if fp8_cache else dtype
        # TRITON_INTERPRET counts as it stood when the kernels were defined, so ask a kernel and not the environment.
        self._compiled = isinstance(activate, triton.JITFunction)
        self._gpu = _select_gpu(device) if self._compiled else _interpreted_gpu(dtype)
        if fp8_cache and dtype.itemsize != 2:
            raise ConfigError("`kv_cache_dtype` is fp8, which needs a `dtype` of bfloat16 or float16.")
        if fp8_cache and self._gpu.capability < FP8_CAPABILITY:
            raise ConfigError(
                f"`kv_cache_dtype` is fp8, which needs compute capability {FP8_CAPABILITY / 10} or later, and this GPU "
                f"has {self._gpu.capability / 10}. Leave it out."
            )

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
    ) -> Linear:
        bias = None if bias is None else self._place(bias, self.activation_dtype)
        if isinstance(weight, Tensor):
            return TritonLinear(self.store.keep(lambda: weight, self.activation_dtype), bias, activation, gated)
        ours = self._warm(TritonQuantizedLinear(self._pack([weight]), bias, activation, gated))
        return self._vendor.linear(ours) if self._vendor else ours

    def lora(self, weights: LoraWeights, batch: LoraBatch, activation: Activation | None, gated: bool) -> Lora:
        return TritonLora(weights, batch, activation, gated)

    def router(self, routing: Routing, correction: Tensor | None = None, scales: Tensor | None = None) -> TritonRouter:
        return TritonRouter(routing, *self._place_optional(correction, scales))

    def experts(
        self, first: Sequence[Weight], second: Sequence[Weight], spec: ExpertSpec, biases: ExpertBiases = (None, None)
    ) -> TritonExperts:
        return self._warm(TritonExperts(self._pack(first), self._pack(second), spec, *map(self._keep_bias, biases)))

    def slice_norm(self, gains: Tensor, eps: float) -> TritonSliceNorm:
        return TritonSliceNorm(self._place(gains, torch.float32), eps)

    def norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> TritonNorm:
        bias = None if bias is None else self._place(bias, torch.float32)
        return TritonNorm(self._place(weight, torch.float32), bias, eps, centred)

    def attention(
        self,
        heads: Heads,
        rotary: Tensor | None,
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        if heads.size <= MAX_HEAD_SIZE and heads.size % 2 == 0:
            ours = TritonAttention(heads, rotary, pages.view(self.cache_dtype), self._gpu, scales, sinks)
            return self._vendor.attention(ours, heads, rotary is not None, self._gpu) if self._vendor else ours
        if self.cache_dtype == FP8:
            raise ConfigError(
                f"`kv_cache_dtype` is fp8, which needs an even head size of at most {MAX_HEAD_SIZE}, and this model's "
                f"is {heads.size}. Leave it out."
            )
        return super().attention(heads, rotary, pages, sinks=sinks)

    def latent_attention(self, heads: LatentHeads, up: Tensor, rotary: Tensor, cache: Tensor) -> LatentAttention:
        if TritonLatentAttention.takes(heads):
            return self._warm(TritonLatentAttention(heads, up, rotary, cache, self._gpu))
        self._refuse_fp8_cache("latent attention")
        return super().latent_attention(heads, up, rotary, cache)

    def indexer(self, heads: IndexHeads, rotary: Tensor, cache: Tensor) -> Indexer:
        if TritonIndexer.takes(heads):
            return TritonIndexer(heads, rotary, cache, self._gpu)
        self._refuse_fp8_cache("indexer")
        return super().indexer(heads, rotary, cache)

    def recurrence(self, heads: RecurrentHeads, weights: RecurrentWeights, eps: float, pages: Tensor) -> Recurrence:
        if TritonRecurrence.takes(heads):
            return TritonRecurrence(heads, self._place_recurrent(weights), eps, pages, self._gpu)
        return super().recurrence(heads, weights, eps, pages)

    def gather(
        self, order: Tensor, tokens: Tensor, tables: Tensor, shape: StepShape
    ) -> tuple[Tensor, list[AttentionMetadata]]:
        return gather_inputs(order, tokens, tables, shape)

    def sampler(self, real_tokens: int) -> TritonSampler:
        return TritonSampler(real_tokens)

    def look_up(self, tokens: Tensor, lengths: Tensor, lookup: Lookup) -> NDArray[np.int32]:
        look_up(tokens, lengths, lookup)
        return lookup.counts  # what it found is known only to the device

    def capture(self, forward: Forward, largest: StepShape, progress: Callable[[int, int], None]) -> Forward:
        return forward if self.synchronizing else Graphs(forward, largest, progress)

    def _refuse_fp8_cache(self, operation: str) -> None:
        if self.cache_dtype == FP8:
            raise ConfigError(
                f"`kv_cache_dtype` is fp8, which only the Triton kernels have, and this model's {operation} is too "
                "large for them. Leave it out."
            )

    def _pack(self, weights: Sequence[Weight]) -> PackedWeights:
        return PackedWeights(weights, self.store, self.activation_dtype, self._gpu)

    def _warm(self, operation: Tiled) -> Tiled:
        if self._compiled:
            operation.warm_up(torch.empty(0, dtype=self.activation_dtype, device=self.device))
        return operation


def _select_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        raise ConfigError(
            f"The Triton kernels need a CUDA device, and the device is {device}. Leave `kernels` unset, or start the "
            "process with TRITON_INTERPRET=1 to run them, very slowly, in Triton's interpreter."
        )
    if torch.version.hip:  # which calls its devices "cuda" too
        raise ConfigError(
            "The Triton kernels need an NVIDIA GPU, and this torch is for ROCm. Set `kernels: reference`."
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError(
            "Triton needs a C compiler to build its launcher. Install gcc and Python's headers, or set CC."
        )
    gpu = Gpu.of(device)
    if gpu.capability < A100.capability:
        raise ConfigError(
            f"The Triton kernels need compute capability 8.0 or later, and {torch.cuda.get_device_name(device)} has "
            f"{gpu.capability / 10}. Set `kernels: reference`."
        )
    if device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the thread's current device, wherever the tensors are
    return gpu


def _interpreted_gpu(dtype: torch.dtype) -> Gpu:
    if dtype == torch.bfloat16:
        raise ConfigError(
            "TRITON_INTERPRET is set and the dtype is bfloat16, which Triton's interpreter multiplies wrongly. "
            "Set `dtype` to float16 or float32."
        )
    return H100
