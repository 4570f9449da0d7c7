"""What prefill replicas and decoders give together, each forecast for its own part of a request."""

from collections.abc import Callable
from dataclasses import replace

from rayllm.planner.traffic import Forecast, Service, Workload

Estimate = Callable[[Workload], Forecast]  # of one replica


def prompts_only(workload: Workload) -> Workload:
    return replace(workload, output_len=1, request_rate=None)


def replies_only(workload: Workload) -> Workload:
    return replace(workload, prefilled=True, request_rate=None)


def best_split(estimate: Estimate, workload: Workload, replicas: int) -> int:
    """How many of the replicas should compute prompts."""
    prompts, replies = (estimate(part(workload)).limit.requests_per_s for part in (prompts_only, replies_only))
    return max(range(1, replicas), key=lambda count: min(count * prompts, (replicas - count) * replies))


def combined(estimate: Estimate, workload: Workload, prefills: int, decoders: int) -> Forecast:
    """For one decoder, with its share of the prefill replicas. `workload` has the rate of the whole service."""
    parts, counts = (prompts_only(workload), replies_only(workload)), (prefills, decoders)
    both = first, second = estimate(parts[0]), estimate(parts[1])
    limits = [count * each.limit.requests_per_s for count, each in zip(counts, both, strict=True)]
    sustained = min(count * each.sustained.requests_per_s for count, each in zip(counts, both, strict=True))

    def joined(prompt: Service, reply: Service) -> Service:
        return replace(reply, first_token_s=prompt.first_token_s + reply.first_token_s)

    def at(rate: float) -> Service:
        sides = (estimate(replace(part, request_rate=rate / count)) for part, count in zip(parts, counts, strict=True))
        return joined(*(each.target or each.sustained for each in sides))

    def share(name: str) -> float:
        loads = zip(counts, both, limits, strict=True)
        return sum(count * float(getattr(each, name)) * min(limits) / own for count, each, own in loads) / sum(counts)

    busiest = second.limit if limits[1] <= limits[0] else at(min(limits))
    return Forecast(
        joined(first.alone, second.alone),
        at(rate) if (rate := workload.request_rate) and rate <= sustained else None,
        at(sustained),
        replace(busiest, requests_per_s=min(limits) / decoders, first_token_s=first.limit.first_token_s),
        both[limits.index(min(limits))].bottleneck,
        share("prefill_share"),
        share("decode_share"),
    )
