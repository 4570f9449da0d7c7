"""Counters and histograms as plain data that can be sent and added up, and the list of those that exist."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from rayllm.telemetry.entry import key_name

_GAPS_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 80)
_WAITS_S = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 240, 480, 960, 1920)
_TOKENS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)

# name -> (the labels after `model_name`, what it counts)
COUNTERS = {
    "requests_ended": (("reason",), "Requests that have ended."),
    "request_success": (("finished_reason",), "Requests that generated to their end."),
    "prompt_tokens": ((), "Prompt tokens of the requests that reached their first token."),
    "generation_tokens": ((), "Output tokens delivered."),
    "prefix_cache_queries": ((), "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ((), "Prompt tokens found in the prefix cache."),
    "num_preemptions": ((), "Times that a sequence gave up its KV cache to another."),
    "recomputed_tokens": ((), "Tokens computed again after a preemption, or a move to another replica."),
    "kv_transferred_tokens": ((), "Tokens whose KV cache came from another replica."),
    "kv_transfer_failures": ((), "Transfers that broke off, so that the rest was recomputed."),
    "swapped_in_tokens": ((), "Tokens whose KV cache came back from host memory."),
    "spec_decode_num_drafts": ((), "Drafts that were verified."),
    "spec_decode_num_draft_tokens": ((), "Tokens in those drafts."),
    "spec_decode_num_accepted_tokens": ((), "Draft tokens that were accepted."),
    "spec_decode_num_accepted_tokens_per_pos": (("position",), "Accepted draft tokens, by their place in the draft."),
    "restarts": (("cause",), "Restarts of an engine's loop or workers, and replicas lost."),
    "requests_resumed": ((), "Times that a request went on after a fault of its engine, or on another ingress."),
    "key_requests": (("key_name", "reason"), "`requests_ended`, by the name of the API key."),
    "key_prompt_tokens": (("key_name",), "`prompt_tokens`, likewise."),
    "key_cached_tokens": (("key_name",), "`prefix_cache_hits`, likewise."),
    "key_generation_tokens": (("key_name",), "`generation_tokens`, likewise."),
}
# name -> (upper bounds, what it measures)
HISTOGRAMS: dict[str, tuple[tuple[float, ...], str]] = {
    "time_to_first_token_seconds": (_WAITS_S, "From a request's arrival to its first token."),
    "inter_token_latency_seconds": (_GAPS_S, "Between one token of a sequence and the next."),
    "request_time_per_output_token_seconds": (_GAPS_S, "A request's mean time between tokens."),
    "e2e_request_latency_seconds": (_WAITS_S, "From arrival to end, for admitted requests, however they ended."),
    "request_queue_time_seconds": (_WAITS_S, "An admitted request's wait for admission and in the queue."),
    "request_prefill_time_seconds": (_WAITS_S, "A request's time in prefill."),
    "request_decode_time_seconds": (_WAITS_S, "A request's time in decoding."),
    "request_inference_time_seconds": (_WAITS_S, "A request's time in prefill and decoding."),
    "request_prompt_tokens": (_TOKENS, "An admitted request's prompt tokens."),
    "request_generation_tokens": (_TOKENS, "An admitted request's output tokens."),
    "recovery_seconds": (_WAITS_S, "From an engine's last sign of life until all its requests had moved on."),
}


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for what passes every bound
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


@dataclass(slots=True)
class MetricsDelta:
    """A counter's key is its name, its model ("" if none is known), then its other labels."""

    counters: Counter[tuple[str, ...]] = field(default_factory=Counter)
    histograms: dict[tuple[str, str], Histogram] = field(default_factory=dict)

    def histogram(self, name: str, model: str) -> Histogram:
        if (found := self.histograms.get((name, model))) is None:
            found = self.histograms[name, model] = Histogram(HISTOGRAMS[name][0])
        return found

    def count_end(self, model: str | None, tenant: str | None, reason: str) -> None:
        self.counters["requests_ended", model or "", reason] += 1
        self.counters["key_requests", model or "", key_name(tenant), reason] += 1

    def count_tokens(self, model: str | None, tenant: str | None, prompt: int, cached: int, output: int) -> None:
        """Totals and keys' shares are counted only here, together, so they always add up."""
        counters, model, key = self.counters, model or "", key_name(tenant)
        counters["prefix_cache_queries", model] += prompt
        for total, share, count in (
            ("prompt_tokens", "key_prompt_tokens", prompt),
            ("prefix_cache_hits", "key_cached_tokens", cached),
            ("generation_tokens", "key_generation_tokens", output),
        ):
            if count:
                counters[total, model] += count
                counters[share, model, key] += count

    def usage(self) -> dict[str, dict[str, Counter[str]]]:
        """By model and key name: requests, those refused at a limit, and tokens."""
        found: dict[str, dict[str, Counter[str]]] = {}
        for (name, model, *labels), count in self.counters.items():
            if name.startswith("key_"):
                own = found.setdefault(model, {}).setdefault(labels[0], Counter())
                own["rate_limited" if labels[1:] == ["rate_limited"] else name.removeprefix("key_")] += count
        return found

    def add(self, other: "MetricsDelta") -> None:
        self.counters.update(other.counters)
        for key, theirs in other.histograms.items():
            ours = self.histogram(*key)
            ours.counts = [one + another for one, another in zip(ours.counts, theirs.counts, strict=True)]
            ours.sum += theirs.sum
