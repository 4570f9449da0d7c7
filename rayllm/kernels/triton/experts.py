# mypy: allow-untyped-decorators
"""A mixture of experts. Every shape and grid follows from the number of tokens alone, so a CUDA graph can hold it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayllm.kernels.interface import ExpertSpec
from rayllm.kernels.moe import Routing
from rayllm.kernels.triton.linear import apply_activation
from rayllm.kernels.triton.quantized import Dispatch, PackedWeights, sum_splits
from rayllm.kernels.triton.tiles import options, padded

_SCANNED = 1024  # pairs at a time
_LOWEST = tl.constexpr(-1e30)  # what NaN ranks as: above the experts that cannot be chosen


@triton.jit
def _rank(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each of the COUNT highest values' place among them, and -1 for the rest."""
    lanes = tl.arange(0, values.shape[0])
    places = tl.full(values.shape, -1, tl.int32)
    for place in tl.static_range(COUNT):
        best = lanes == tl.argmax(values, 0)
        places, values = tl.where(best, place, places), tl.where(best, float("-inf"), values)
    return places


@triton.jit
def route(
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    correction: tl.tensor,
    scales: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real = experts < EXPERTS
    choice = tl.load(logits + token * EXPERTS + experts, real, float("-inf")).to(tl.float32)
    if SCORING == "softmax":
        weights = tl.exp(choice - tl.max(choice, 0))
        weights /= tl.sum(weights, 0)
    else:
        weights = tl.sigmoid(choice)
    if correction is not None:
        choice = weights + tl.load(correction + experts, real, 0.0)
    elif GROUPS > 1:
        choice = weights
    # Padding in a graph's batch may be NaN, and must still pick experts that exist.
    choice = tl.where(real, tl.where(choice > _LOWEST, choice, _LOWEST), float("-inf"))
    if GROUPS > 1:
        member = experts[None, :] // (EXPERTS // GROUPS) == tl.arange(0, PADDED_GROUPS)[:, None]
        grouped = tl.where(member, choice[None, :], float("-inf"))
        others = tl.where(experts[None, :] == tl.argmax(grouped, 1)[:, None], float("-inf"), grouped)
        kept = _rank(tl.max(grouped, 1) + tl.max(others, 1), TOP_GROUPS) >= 0
        choice = tl.max(tl.where(kept[:, None], grouped, float("-inf")), 0)
    places = _rank(choice, TOP_K)
    selected = places >= 0
    if RENORMALIZE:
        weights /= tl.sum(tl.where(selected, weights, 0.0), 0) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + experts, real, 0.0)
    tl.store(topk_ids + token * TOP_K + places, experts, selected)
    tl.store(topk_weights + token * TOP_K + places, weights * SCALE, selected)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(counts: tl.tensor, pair_ids: tl.tensor, topk_ids: tl.tensor, pairs: int, SCANNED: tl.constexpr) -> None:
    """Each program lists one expert's pairs, in order."""
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, pairs, SCANNED):
        pair = start + tl.arange(0, SCANNED)
        mine = tl.load(topk_ids + pair, pair < pairs, -1) == expert
        indices = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(pair_ids + expert.to(tl.int64) * pairs + indices, pair, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@dataclass(frozen=True, slots=True)
class TritonRouter:
    routing: Routing
    correction: Tensor | None = None
    scales: Tensor | None = None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        (tokens, experts), routing = logits.shape, self.routing
        ids, weights = (logits.new_empty((tokens, routing.top_k), dtype=each) for each in (torch.int32, torch.float32))
        route[(tokens,)](
            ids, weights, logits, self.correction, self.scales, experts, padded(experts), routing.top_k,
            routing.renormalize, routing.scoring, routing.groups, triton.next_power_of_2(routing.groups),
            routing.top_groups, routing.scale, **options(1 if routing.groups == 1 else 4),
        )  # fmt: skip
        return ids, weights


@dataclass(frozen=True, slots=True)
class TritonExperts:
    first: PackedWeights
    second: PackedWeights
    spec: ExpertSpec
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        spec, pairs, experts = self.spec, ids.numel(), len(self.first.qweight)
        counts, pair_ids = (x.new_empty(size, dtype=torch.int32) for size in (padded(experts), (experts, pairs)))
        sort_pairs[(len(counts),)](counts, pair_ids, ids, pairs, _SCANNED, **options(4))
        dispatch = Dispatch(ids.view(-1), counts, pair_ids, spec.elsewhere)
        before, after = (weights, None) if spec.weight_inputs else (None, weights)
        product = self.first.multiply_grouped(x, dispatch, self.first_bias, before)
        inner = apply_activation(product, spec.activation, spec.gated)
        outputs = self.second.multiply_grouped(inner, dispatch, self.second_bias, after)
        return sum_splits(outputs.view(*ids.shape, -1), x.dtype)

    def warm_up(self, like: Tensor) -> None:
        """Compile for each size of tile now, so that no step waits for the compiler."""
        for rows in 0, *(int(tile.max_rows) for tile in self.first.tiles[:-1]):
            shape = rows * (len(self.first.qweight) + self.spec.elsewhere) // self.spec.top_k + 1, self.spec.top_k
            ids, weights = (like.new_zeros(shape, dtype=each) for each in (torch.int32, torch.float32))
            self(like.new_zeros((shape[0], self.first.inputs)), ids, weights)
