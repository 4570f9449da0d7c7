"""The rates that an engine's cost model would learn on a card, worked out from the card's figures."""

import math
from collections import defaultdict
from dataclasses import replace
from operator import add

from rayllm.core.capacity import Capacity
from rayllm.core.cost import Rates
from rayllm.core.speculation.tuner import expected_speedup
from rayllm.models.architecture import Architecture
from rayllm.models.layout import Layout
from rayllm.planner import cards
from rayllm.planner.footprint import Precision, fullest_rank
from rayllm.planner.traffic import Forecast, Service, Workload, forecast
from rayllm.protocol.cache import BLOCK_SIZE, CacheSpec, LayerSpec, StateSpec
from rayllm.protocol.speculation import SpeculationLimits


def estimate(
    model: Architecture,
    card: cards.Card,
    ranks: int,
    precision: Precision,
    workload: Workload,
    capacity: Capacity,
    speculation: SpeculationLimits | None = None,
) -> Forecast:
    """Tokens are taken to choose their experts independently and evenly, and a step reads only those chosen.

    A pipeline's fullest stage sets its pace. The sequences go in one batch for each stage, so that stage reads its
    weights so many times for each token of a sequence.
    """
    layout = fullest_rank(precision.applied(model), ranks)
    read_s: defaultdict[float, float] = defaultdict(float)  # by the chance that a token passes an expert over
    for each in layout.weights():
        size = each.spec.copies * layout.size_bytes(each, precision.values)
        read_s[1 - each.spec.active / each.spec.copies] += size / (card.memory_bytes_per_s * cards.MEMORY_EFFICIENCY)

    def unread_s(tokens: float) -> float:
        each = max(1.0, tokens / capacity.stages) if capacity.stages > 1 else tokens
        return capacity.stages * sum(seconds * math.pow(chance, each) for chance, seconds in read_s.items())

    def head_bytes(own: Layout) -> int:
        head = own.outer.get("embedding" if own.architecture.tied else "head")
        return own.size_bytes(head, precision.values) if head else head_bytes(layout) if own.last else 0

    rates, draft_rates = _rates(layout, head_bytes(layout), card, precision, workload), Rates()
    if drafter := layout.drafter:
        draft_rates = _rates(drafter, head_bytes(drafter), card, precision, workload)
        if drafter.architecture.draft_head:  # which computes every step's tokens
            rates = Rates(*map(add, rates, _rates(drafter, 0, card, precision, workload)))
    rates = rates._replace(step=rates.step * capacity.stages)
    found = forecast(workload, capacity, rates, unread_s)
    if speculation is None:
        return found

    def with_drafts(service: Service) -> Service:
        rows, context = max(1, round(service.running)), workload.input_len + workload.output_len / 2
        # A draft chooses experts of its own, so on a few rows each of its tokens reads more weights.
        own = rates._replace(step=rates.step - unread_s(rows), token=rates.token + unread_s(rows) - unread_s(rows + 1))
        speedup = expected_speedup(speculation, own, draft_rates, workload.acceptance_rate, rows, context)
        return replace(service, speculation_speedup=speedup)

    target = with_drafts(found.target) if found.target else None
    return replace(found, alone=with_drafts(found.alone), target=target, sustained=with_drafts(found.sustained))


def _rates(layout: Layout, head_bytes: int, card: cards.Card, precision: Precision, workload: Workload) -> Rates:
    """The fullest rank sets the pace. As in the cost model, reading, computing and exchanging do not overlap."""
    model, ranks, read_bytes, operations = layout.architecture, layout.shard.ranks, head_bytes, 0.0
    for weight in (weight for layer in layout.layers for weight in layer.values() if weight.spec.linear):
        held = layout.format(weight)
        in_fp8 = held is not None and held.kind == "fp8" and held.narrow_inputs and card.multiplies_fp8
        read_bytes += weight.spec.copies * layout.size_bytes(weight, precision.values)
        operations += weight.spec.active * math.prod(weight.shape) * (1 if in_fp8 else 2)
    bytes_per_s = card.memory_bytes_per_s * cards.MEMORY_EFFICIENCY
    parts = sum(bool(part.weights) for part in (*layout.mixers, *layout.mlps))  # two in most layers
    all_reduces = parts if ranks > 1 else 0
    sent_bytes = all_reduces * 2 * model.hidden_size * 2 * (ranks - 1) / ranks  # 16-bit values, twice round a ring
    fixed_s = parts / 2 * cards.LAYER_S + all_reduces * card.link.latency_s
    sent_s = sent_bytes / (card.link.bytes_per_s * cards.LINK_EFFICIENCY)
    context = workload.input_len + workload.output_len / 2
    token_bytes = sum(_moved_bytes(each.cache, precision.cache, context) for each in layout.mixers if each.cache)
    pair_flops = sum(mixer.pair_flops * _seen(mixer.cache, workload.input_len, power=2) for mixer in layout.mixers)
    return Rates(
        step=read_bytes / bytes_per_s + fixed_s,
        token=operations / (card.flops * cards.MATRIX_EFFICIENCY) + sent_s,
        context=token_bytes / bytes_per_s,
        pair=pair_flops / (card.flops * cards.ATTENTION_EFFICIENCY),
    )


def _moved_bytes(spec: LayerSpec, value_bytes: int, context: float) -> float:
    """By a decoding step, for each token of its context. A recurrent state is read and written whole."""
    if isinstance(spec, StateSpec):
        return 2 * spec.size_bytes / context
    return spec.page_bytes(value_bytes) * _seen(spec, context, power=1) / BLOCK_SIZE


def _seen(cache: LayerSpec | None, length: float, power: int) -> float:
    """The share that a sliding window leaves of a context's tokens, or with a `power` of 2, of a prompt's pairs."""
    return 1 - max(0.0, 1 - cache.window / length) ** power if isinstance(cache, CacheSpec) and cache.window else 1.0
