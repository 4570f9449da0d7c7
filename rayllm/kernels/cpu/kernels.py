"""The CPU's set of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.cpu import sampling
from rayllm.kernels.cpu.attention import CpuAttention, compile_attention
from rayllm.kernels.cpu.experts import CpuExperts, CpuRouter
from rayllm.kernels.cpu.jit import CONVERTS_FLOAT16
from rayllm.kernels.cpu.linear import CpuLinear, compile_linear, stored_dtype
from rayllm.kernels.cpu.lora import CpuLora
from rayllm.kernels.cpu.memory import HugePageStore, reserve
from rayllm.kernels.cpu.norm import CpuNorm, CpuSliceNorm, compile_norm
from rayllm.kernels.cpu.quantized import CpuQuantizedLinear
from rayllm.kernels.cpu.recurrence import CpuRecurrence
from rayllm.kernels.cpu.replay import Replay
from rayllm.kernels.cpu.thread_pool import compile_thread_pool
from rayllm.kernels.cpu.tiles import TILE_COLUMNS
from rayllm.kernels.interface import (
    Activation,
    ExpertBiases,
    Experts,
    ExpertSpec,
    Forward,
    Heads,
    Recurrence,
    RecurrentWeights,
    Router,
    StepShape,
)
from rayllm.kernels.lora import Lora, LoraBatch, LoraWeights
from rayllm.kernels.moe import ClampedSwiGlu, Routing
from rayllm.kernels.quantized import Weight
from rayllm.kernels.recurrent import RecurrentHeads


def precompile(dtype: torch.dtype) -> None:
    """Compile what every model of this dtype needs, or load it from the disk cache. No shape needs more."""
    compile_thread_pool()
    compile_linear(stored_dtype(dtype))
    compile_norm()
    sampling.precompile()
    compile_attention(_cache_dtype(dtype))


def _cache_dtype(dtype: torch.dtype) -> torch.dtype:
    # Float16 has three more bits of precision than bfloat16, and keys and values seldom need the range.
    return torch.float16 if dtype.itemsize == 2 and CONVERTS_FLOAT16 else torch.float32


class CpuKernels(Kernels):
    """Runs on `torch.get_num_threads()` threads. A token's result is the same whatever that number and its batch."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.cache_dtype = _cache_dtype(dtype)
        self.store = HugePageStore()
        self.overrun_bytes = TILE_COLUMNS * self.cache_dtype.itemsize  # a tile may read past the last value

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        return [torch.from_numpy(each.copy()) for each in arrays]

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
    ) -> CpuLinear | CpuQuantizedLinear:
        if isinstance(weight, Tensor):
            return CpuLinear(weight, bias, activation, gated, self.store)
        return CpuQuantizedLinear([weight], bias, activation, gated, self.store)

    def lora(self, weights: LoraWeights, batch: LoraBatch, activation: Activation | None, gated: bool) -> Lora:
        return CpuLora(weights, batch, activation, gated)

    def router(self, routing: Routing, correction: Tensor | None = None, scales: Tensor | None = None) -> Router:
        if routing == Routing(routing.top_k, routing.renormalize) and correction is None and scales is None:
            return CpuRouter(routing)
        return super().router(routing, correction, scales)

    def experts(
        self, first: Sequence[Weight], second: Sequence[Weight], spec: ExpertSpec, biases: ExpertBiases = (None, None)
    ) -> Experts:
        if isinstance(spec.activation, ClampedSwiGlu) or spec.weight_inputs or any(b is not None for b in biases):
            return super().experts(first, second, spec, biases)
        return CpuExperts(first, second, spec.activation, spec.gated, self.store)

    def slice_norm(self, gains: Tensor, eps: float) -> CpuSliceNorm:
        return CpuSliceNorm(gains, eps)

    def norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> CpuNorm:
        return CpuNorm(weight, bias, eps, centred)

    def attention(
        self,
        heads: Heads,
        rotary: Tensor | None,
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> CpuAttention:
        return CpuAttention(heads, rotary, pages, self.cache_dtype, sinks)

    def recurrence(self, heads: RecurrentHeads, weights: RecurrentWeights, eps: float, pages: Tensor) -> Recurrence:
        if CpuRecurrence.takes(heads, pages):
            return CpuRecurrence(heads, self._place_recurrent(weights), eps, pages)
        return super().recurrence(heads, weights, eps, pages)

    def allocate(self, num_blocks: int, page_bytes: int) -> Tensor:
        size_bytes = num_blocks * page_bytes
        return reserve(size_bytes + self.overrun_bytes, huge_pages=True)[:size_bytes].view(num_blocks, page_bytes)

    def sampler(self, real_tokens: int) -> sampling.CpuSampler:
        return sampling.CpuSampler(real_tokens)

    def capture(self, forward: Forward, largest: StepShape, progress: Callable[[int, int], None]) -> Forward:
        return replace(forward, layers=Replay(forward.layers))
