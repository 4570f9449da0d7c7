"""The dense MLP, and the mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from rayllm.kernels.moe import ClampedSwiGlu, Routing
from rayllm.models.parts.base import PartSpec, WeightSpec
from rayllm.parallel.shard import Dim, Shard, replicated

if TYPE_CHECKING:
    from torch import Tensor

    from rayllm.kernels.interface import Experts
    from rayllm.layers.block import Mlp
    from rayllm.models.loader.parts import PartLoader

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]


@dataclass(frozen=True, slots=True)
class DenseMlp:
    """Its weights are `mlp_in` and `mlp_out`, unless the part that holds it gives another `key`."""

    size: int
    activation: Activation
    gated: bool = True  # `mlp_in` is the gate and then the up projection

    def declare(self, hidden: Dim, shard: Shard, key: str = "mlp") -> PartSpec:
        inner = shard.split_mlp(self.size)
        up = WeightSpec(f"{key}_in", [inner, inner] if self.gated else [inner], [hidden], linear=True)
        down = WeightSpec(f"{key}_out", [hidden], [inner], linear=True)
        return PartSpec([up, down], self.size, activation_width=2 * len(up.rows) * len(inner.local))

    def load(self, loader: PartLoader, key: str = "mlp") -> Mlp:
        up, down = loader.linear(f"{key}_in", self.activation, self.gated), loader.linear(f"{key}_out")
        return lambda x: down(up(x))


@dataclass(frozen=True, slots=True)
class MoE:
    """Every rank holds the router and a slice of every expert, so ranks have equal work however tokens are routed.

    With `Shard.whole_experts` it holds some of the experts, whole, and leaves out the others' terms. Every rank has
    every token already, so the all-reduce that follows is the only exchange either way.

    Its weights are `router`, `expert_in` and `expert_out`. A family may also name `router_correction`, which is added
    to the scores for choosing, and `expert_scales`, which multiply the weights.
    """

    expert: DenseMlp
    num_experts: int
    routing: Routing
    float32_logits: bool = False  # the router's are not rounded to 16 bits; it then has no bias
    clamp: ClampedSwiGlu | None = None  # in place of the experts' activation
    weight_inputs: bool = False  # a token's weight multiplies an expert's input, and not its output
    latent_size: int | None = None  # the experts work at this width, between `latent_in` and `latent_out`, unbiased
    shared: DenseMlp | None = None  # `shared_in` and `shared_out`, which every token passes through
    shared_gate: bool = False  # the sigmoid of `shared_gate` multiplies the shared expert's output

    def declare(self, hidden: Dim, shard: Shard) -> PartSpec:
        experts, top_k = replicated(self.num_experts), self.routing.top_k
        outer = replicated(self.latent_size) if self.latent_size else hidden
        expert = self.expert.declare(outer, Shard(0, 1) if shard.whole_experts else shard, "expert")
        held = self._held(shard)
        weights = [
            WeightSpec("router", [experts], [hidden], linear=True, quantized=False),
            *(WeightSpec(key, [experts], optional=True, suffix="") for key in ("router_correction", "expert_scales")),
            *(
                replace(weight, copies=len(held), first_copy=held.start, active=top_k * len(held) / self.num_experts)
                for weight in expert.weights
            ),
        ]
        max_ranks, width = expert.max_ranks, top_k * (expert.activation_width + outer.size)
        if self.latent_size:
            weights.append(WeightSpec("latent_in", [outer], [hidden], linear=True))
            weights.append(WeightSpec("latent_out", [hidden], [outer], linear=True))
        if self.shared:
            shared = self.shared.declare(hidden, shard, "shared")
            weights += shared.weights
            max_ranks, width = min(max_ranks, shared.max_ranks), max(width, shared.activation_width + hidden.size)
        if self.shared_gate:
            weights.append(WeightSpec("shared_gate", [replicated(1)], [hidden], linear=True, quantized=False))
        return PartSpec(weights, max_ranks, width)

    def load(self, loader: PartLoader) -> Mlp:
        routed = self._load_routed(loader)
        if self.shared is None:
            return routed
        shared = self.shared.load(loader, "shared")
        if not self.shared_gate:
            return lambda x: routed(x).add_(shared(x))
        gate = loader.linear("shared_gate")
        return lambda x: routed(x).addcmul_(shared(x), gate(x).sigmoid())

    def load_router(self, loader: PartLoader) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """For a part that routes by one input and gives the experts another. It returns their ids and weights."""
        keys = "router_correction", "expert_scales"
        vectors = (loader.tensor(key)[0] if key in loader.weights else None for key in keys)
        choose, logits = loader.kernels.router(self.routing, *vectors), self._load_logits(loader)
        return lambda x: choose(logits(x))

    def load_experts(self, loader: PartLoader) -> Experts:
        import torch

        from rayllm.kernels.interface import ExpertSpec

        (up, up_bias), (down, down_bias) = loader.copies("expert_in"), loader.copies("expert_out")
        activation = self.clamp or self.expert.activation
        held = self._held(loader.layout.shard)
        elsewhere = self.num_experts - len(held)
        spec = ExpertSpec(self.routing.top_k, activation, self.expert.gated, self.weight_inputs, elsewhere)
        experts = loader.kernels.experts(up, down, spec, (up_bias, down_bias))
        if not elsewhere:
            return experts
        local = torch.full((self.num_experts,), -1, dtype=torch.int32)
        local[held.start : held.stop] = torch.arange(len(held))
        local = local.to(loader.kernels.device)
        return lambda x, ids, weights: experts(x, local.index_select(0, ids.view(-1)).view_as(ids), weights)

    def _held(self, shard: Shard) -> range:
        return shard.split(self.num_experts).local if shard.whole_experts else range(self.num_experts)

    def _load_logits(self, loader: PartLoader) -> Callable[[Tensor], Tensor]:
        if self.float32_logits:
            return loader.kernels.float32_linear(loader.copies("router")[0][0])
        return loader.linear("router")

    def _load_routed(self, loader: PartLoader) -> Mlp:
        experts, route = self.load_experts(loader), self.load_router(loader)
        if self.latent_size is None:
            return lambda x: experts(x, *route(x))
        narrow, widen = loader.linear("latent_in"), loader.linear("latent_out")
        return lambda x: widen(experts(narrow(x), *route(x)))
