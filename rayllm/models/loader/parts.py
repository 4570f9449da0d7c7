"""From declared weights to the kernels that own them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import Activation, Linear, Norm
from rayllm.kernels.lora import Lora
from rayllm.kernels.quantized import Weight, align, quantize
from rayllm.kernels.store import Read
from rayllm.models.layout import Layout, ShardedWeight
from rayllm.models.loader.source import WeightSource
from rayllm.models.lora.slots import AdapterSlots
from rayllm.parallel.group import Group
from rayllm.parallel.shard import Dim


@dataclass(frozen=True, slots=True)
class _AdaptedLinear:
    base: Linear
    lora: Lora

    def __call__(self, x: Tensor) -> Tensor:
        return self.lora(x, self.base(x))

    def rows(self, ids: Tensor) -> Tensor:
        return self.base.rows(ids)


@dataclass(frozen=True, slots=True)
class PartLoader:
    """Reads one layer's weights by their keys, one at a time. Every read passes through the kernels' store."""

    layout: Layout
    source: WeightSource
    dtype: torch.dtype
    kernels: Kernels
    weights: Mapping[str, ShardedWeight]
    group: Group = field(default_factory=Group)
    adapters: AdapterSlots | None = None

    def linear(self, key: str, activation: Activation | None = None, gated: bool = False) -> Linear:
        def read() -> Read:
            weight, bias = self._read(self.weights[key])
            return Read([weight], [bias])

        (weight,), (bias,) = self.kernels.store.read(read)
        if self.weights[key].spec.columns[0].local.start > 0:
            bias = None  # ranks that split the inputs sum their outputs, so only the first may add it
        if self.adapters and (lora := self.adapters.lora(self.weights[key], activation, gated)):
            return _AdaptedLinear(self.kernels.linear(weight, bias), lora)
        return self.kernels.linear(weight, bias, activation, gated)

    def copies(self, key: str) -> tuple[Sequence[Weight], Tensor | None]:
        """In one format, for a grouped kernel, and their biases as `[copies, out]`. All may be outlines."""
        weight = self.weights[key]
        biased = weight.biased and weight.spec.columns[0].local.start == 0  # as in `linear`

        def read() -> Read:
            matrices, biases = zip(*map(self._read, weight.copies()), strict=True)
            return Read(align(list(matrices)) + ([torch.stack(biases)] if biased else []))

        found = self.kernels.store.read(read).matrices
        return found[: weight.spec.copies], found[-1] if biased and isinstance(found[-1], Tensor) else None

    def tensor(self, key: str) -> tuple[Tensor, Tensor | None]:
        """A weight that is not linear, and its bias, in float32."""

        def read() -> Read:
            weight, bias = self.source.read(self.weights[key], torch.float32)
            assert isinstance(weight, Tensor)
            return Read(values=[weight, bias])

        weight, bias = self.kernels.store.read(read).values
        assert weight is not None
        return weight, bias

    def norm(self, key: str) -> Norm:
        """It has no weights if the family names none."""
        model = self.layout.architecture
        if key not in self.weights:
            return self.kernels.norm(torch.ones(model.hidden_size), None, model.norm_eps, model.layer_norm)
        weight, bias = self.tensor(key)
        return self.kernels.norm(weight + model.norm_offset, bias, model.norm_eps, model.layer_norm)

    def slice_norm(self, **slices: int) -> Callable[[Tensor], Tensor]:
        """In place, each key's RMSNorm on so many slices of a row. Without the weights, it is the identity."""
        model = self.layout.architecture
        if not slices.keys() <= self.weights.keys():
            return lambda x: x
        gains = torch.cat([self.tensor(key)[0].expand(count, -1) for key, count in slices.items()])
        norm = self.kernels.slice_norm(gains + model.norm_offset, model.norm_eps)

        def normed(x: Tensor) -> Tensor:
            norm(x)
            return x

        return normed

    def kv_scales(self, key: str, kv_heads: Dim) -> Tensor | None:
        """The checkpoint's scales for the attention that has this weight. Only an FP8 cache reads them."""
        if self.kernels.cache_dtype != torch.float8_e4m3fn:
            return None
        read = self.kernels.store.read(lambda: Read(values=[self.source.kv_scales(self.weights[key], kv_heads)]))
        return read.values[0]

    def is_tied(self) -> bool:
        """Some fine-tunes train a head of their own and leave the config saying that it is tied."""

        def same() -> bool:
            head, embedding = (self.source.read(self.weights[key], self.dtype)[0] for key in ("head", "embedding"))
            return isinstance(head, Tensor) and isinstance(embedding, Tensor) and torch.equal(head, embedding)

        def read() -> Read:
            return Read(values=[torch.tensor(not self.source.has_head or same())])

        return self.layout.architecture.tied and bool(self.kernels.store.read(read).values[0])

    def _read(self, weight: ShardedWeight) -> tuple[Weight, Tensor | None]:
        values, bias = self.source.read(weight, self.dtype)
        if isinstance(values, Tensor) and not self.source.quantized and (wanted := self.layout.format(weight)):
            return quantize(values.to(self.kernels.device), wanted.kind, wanted.group, wanted.narrow_inputs), bias
        return values, bias
