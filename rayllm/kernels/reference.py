"""Every kernel in plain torch: the oracle in tests, and the fallback where there is no faster one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from rayllm.kernels.interface import Activation, AttentionMetadata, ExpertSpec, Heads, Linear, StepShape
from rayllm.kernels.moe import ClampedSwiGlu, Routing
from rayllm.protocol.cache import BLOCK_SIZE

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def activate(product: Tensor, activation: Activation | ClampedSwiGlu | None, gated: bool) -> Tensor:
    if activation is None:
        return product
    if isinstance(activation, ClampedSwiGlu):
        gate, up = product.clamp(max=activation.limit).chunk(2, dim=-1)
        return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(min=-activation.limit) + 1)
    if not gated:
        return ACTIVATIONS[activation](product)
    gate, up = product.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


@dataclass(frozen=True, slots=True)
class ReferenceLinear:
    weight: Tensor  # [out, in]
    bias: Tensor | None
    activation: Activation | None
    gated: bool

    def __call__(self, x: Tensor) -> Tensor:
        return activate(functional.linear(x, self.weight, self.bias), self.activation, self.gated)

    def rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


@dataclass(frozen=True, slots=True)
class ReferenceRouter:
    routing: Routing
    correction: Tensor | None  # [experts] float32, as are the scales
    scales: Tensor | None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing, logits = self.routing, logits.float()
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        choice = scores if self.correction is None else scores + self.correction
        if routing.groups > 1:
            grouped = choice.unflatten(1, (routing.groups, -1))
            dropped = grouped.topk(2).values.sum(-1).topk(routing.groups - routing.top_groups, largest=False).indices
            choice = grouped.scatter(1, dropped[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        elif self.correction is None:
            choice = logits  # scores can round to the same value
        ids = choice.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        if self.scales is not None:
            weights *= self.scales[ids]
        return ids.int(), weights * routing.scale


@dataclass(frozen=True, slots=True)
class ReferenceExperts:
    spec: ExpertSpec
    first: tuple[Linear, ...]
    second: tuple[Linear, ...]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        spec, y = self.spec, torch.zeros_like(x, dtype=torch.float32)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, indices = torch.where(ids == expert)
            inputs, weight = x[tokens], weights[tokens, indices, None]
            product = self.first[expert]((inputs * weight).to(x.dtype) if spec.weight_inputs else inputs)
            outputs = self.second[expert](activate(product, spec.activation, spec.gated)).float()
            y.index_add_(0, tokens, outputs if spec.weight_inputs else outputs * weight)
        return y.to(x.dtype)


@dataclass(frozen=True, slots=True)
class ReferenceSliceNorm:
    gains: Tensor  # [slices, size] float32
    eps: float

    def __call__(self, x: Tensor) -> None:
        slices = x[:, : self.gains.numel()].unflatten(1, self.gains.shape)
        y = slices.float()
        slices.copy_(y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * self.gains)


@dataclass(frozen=True, slots=True)
class ReferenceNorm:
    weight: Tensor  # float32, as is the bias
    bias: Tensor | None
    eps: float
    centred: bool

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        y = residual.add_(x).float()
        if self.centred:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * self.weight
        return (y if self.bias is None else y + self.bias).to(x.dtype)


class ReferenceAttention:
    def __init__(self, heads: Heads, rotary: Tensor | None, pages: Tensor, sinks: Tensor | None = None) -> None:
        self.heads = heads
        self.rotary = rotary
        self.sinks = sinks
        self.keys, self.values = pages.view(len(pages), 2, BLOCK_SIZE, heads.kv, heads.size).unbind(1)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata) -> Tensor:
        heads = self.heads
        queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=1)
        if self.rotary is not None:
            queries, keys = (_rotate(x, self.rotary[batch.positions], heads.interleaved) for x in (queries, keys))
        if heads.temperature:
            strength, period, offset = heads.temperature
            gains = 1 + strength * ((batch.positions + offset) // period).log1p()
            queries = (queries * gains[:, None, None]).to(qkv.dtype)
        slots = batch.slots // BLOCK_SIZE, batch.slots % BLOCK_SIZE
        self.keys[slots], self.values[slots] = keys, values
        starts = batch.query_starts.tolist()
        lookahead = torch.zeros_like(batch.positions) if batch.lookahead is None else batch.lookahead
        outputs = [
            self._attend(queries[start:end], lookahead[start:end], table, length)
            for (start, end), table, length in zip(
                pairwise(starts), batch.block_tables, batch.context_lens.tolist(), strict=True
            )
        ]
        return torch.cat(outputs).flatten(1)

    def _attend(self, queries: Tensor, lookahead: Tensor, table: Tensor, length: int) -> Tensor:
        window = self.heads.window or length + 1  # positive even for a padding sequence, whose length is 0
        first = length - len(queries)
        oldest = first - first % window if self.heads.chunked else first + 1 - window
        positions = torch.arange(max(0, oldest), length, device=queries.device)
        slots = table[positions // BLOCK_SIZE], positions % BLOCK_SIZE
        keys, values = self.keys[slots], self.values[slots]
        age = positions[-len(queries) :, None] - positions  # [queries, keys]
        visible = (age >= -lookahead[:, None]) & (
            age <= (age + positions) % window if self.heads.chunked else age < window
        )
        if self.sinks is not None:  # one more key and value, both zero, whose score comes from the mask
            keys, values = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keys, values))
            mask = torch.where(visible, 0.0, -torch.inf).expand(len(self.sinks), -1, -1)
            visible = torch.cat([mask, self.sinks[:, None, None].expand(-1, len(age), 1)], dim=2).to(keys.dtype)
        queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=self.heads.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


def _rotate(x: Tensor, rotary: Tensor, interleaved: bool = False) -> Tensor:
    (cos, sin), size = rotary[:, None].chunk(2, dim=-1), rotary.shape[1]
    shape, axis = ((size // 2, 2), -1) if interleaved else ((2, size // 2), -2)
    first, second = x[..., :size].float().unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., size:]], dim=-1)


def gather(order: Tensor, tokens: Tensor, tables: Tensor, shape: StepShape) -> tuple[Tensor, list[AttentionMetadata]]:
    """On the host, where NumPy is several times as fast as torch on arrays this small."""
    query_starts, rows, starts = order.cpu().numpy()[:, : shape.sequences + 1]
    counts = query_starts[1:] - query_starts[:-1]
    owners = np.arange(shape.sequences).repeat(counts)
    positions = np.arange(shape.tokens, dtype=np.int32) + (starts - query_starts)[owners]
    used = tables.cpu().numpy()[:, rows[:-1], : -(-shape.max_context_len // BLOCK_SIZE)]
    slots = used[:, owners, positions // BLOCK_SIZE] * np.int64(BLOCK_SIZE) + positions % BLOCK_SIZE

    def place(array: "NDArray[np.integer]") -> Tensor:
        return torch.from_numpy(array.copy()).to(order.device)

    query_bounds, context_lens = place(query_starts), place(starts[:-1] + counts)
    bounds = shape.max_query_len, shape.max_context_len, shape.spans
    return tokens.take(place(rows[owners] * np.int64(tokens.shape[1]) + positions)), [
        AttentionMetadata(place(positions), place(each), query_bounds, context_lens, place(table), *bounds)
        for each, table in zip(slots, used, strict=True)
    ]
