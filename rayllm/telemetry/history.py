"""The last minutes, second by second: for the page's plots, and for the summary in the log."""

import logging
from collections import Counter, deque
from typing import NamedTuple

from rayllm.telemetry.entry import Entry, key_name
from rayllm.telemetry.request_store import RequestStore

logger = logging.getLogger("rayllm.summary")

KEPT = 300
SUMMARY_S = 10.0
_LISTED = 40  # requests


class Sample(NamedTuple):
    """One model at one time. The gauges are None while its supervisor is down; all after them are running totals."""

    at: float  # Unix time
    in_flight: int
    running: int | None
    waiting: int | None
    kv_cache_usage: float | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_tokens: int
    first_token_s: float
    gaps: int
    gap_s: float


class Activity(NamedTuple):
    """What the page shows to one tenant, or to an admin."""

    samples: dict[str, list[Sample]]  # by model
    ended: list[Entry]
    open: list[Entry]
    usage: dict[str, dict[str, Counter[str]]]


class History:
    def __init__(self, store: RequestStore, now: float) -> None:
        self._store = store
        self.samples = {model: deque([self._sample(model, now)], maxlen=KEPT) for model in store.health}
        self._summarized = {model: (samples[0], Counter[str]()) for model, samples in self.samples.items()}
        self._busy: set[str] = set()  # the models whose last line was not the one at zero

    def advance(self, now: float) -> None:
        for model, samples in self.samples.items():
            samples.append(self._sample(model, now))
            self._summarize(model, samples[-1])

    def activity(self, tenant: str | None, since: float) -> Activity:
        """Keys without a name are counted together, so none of them is shown that sum, unless the API is open."""
        samples = {name: [one for one in kept if one.at > since] for name, kept in self.samples.items()}
        usage = self._store.metrics.usage()
        if tenant:
            own = key_name(tenant)
            usage = {model: {own: keys[own]} for model, keys in usage.items() if own and own in keys}
        return Activity(samples, self._store.recent(tenant, _LISTED), self._store.oldest_open(tenant, _LISTED), usage)

    def _sample(self, model: str, now: float) -> Sample:
        metrics, health = self._store.metrics, self._store.health[model]
        engines = health.responsive.values()
        first = metrics.histogram("time_to_first_token_seconds", model)
        gaps = metrics.histogram("inter_token_latency_seconds", model)
        return Sample(
            now,
            sum(entry.model == model for entry in self._store.open_entries()),
            sum(engine.running for engine in engines) if health.supervised else None,
            sum(engine.waiting for engine in engines) if health.supervised else None,
            sum(engine.kv_cache_usage for engine in engines) / max(len(engines), 1) if health.supervised else None,
            metrics.counters["prompt_tokens", model],
            metrics.counters["prefix_cache_hits", model],
            metrics.counters["generation_tokens", model],
            sum(first.counts),
            first.sum,
            sum(gaps.counts),
            gaps.sum,
        )

    def _summarize(self, model: str, now: Sample) -> None:
        then, ended_then = self._summarized[model]
        counters = self._store.metrics.counters
        ended_now = Counter({key[2]: count for key, count in counters.items() if key[:2] == ("requests_ended", model)})
        ended = ended_now - ended_then
        active = bool(now.in_flight or now.running or now.waiting or ended)
        if not active and model not in self._busy:
            self._summarized[model] = now, ended_now  # so that a first line does not average over the idle time
            return
        if (span_s := now.at - then.at) < SUMMARY_S:
            return
        self._summarized[model] = now, ended_now
        (self._busy.add if active else self._busy.discard)(model)
        prompt, cached = now.prompt_tokens - then.prompt_tokens, now.cached_tokens - then.cached_tokens
        output = now.output_tokens - then.output_tokens
        text = f"{model}: {prompt / span_s:,.1f} prompt and {output / span_s:,.1f} output tokens/s. "
        if now.kv_cache_usage is None:
            text += f"In flight: {now.in_flight}; the supervisor is down."
        else:
            text += f"Running: {now.running}; waiting: {now.waiting}; KV cache: {now.kv_cache_usage:.1%}."
        if prompt:
            text += f" Prefix cache hits: {cached / prompt:.0%}."
        if ended:
            text += f" Ended: {', '.join(f'{count} {reason}' for reason, count in ended.most_common())}."
        figures = {
            "model": model,
            "prompt_tokens_per_s": round(prompt / span_s, 1),
            "output_tokens_per_s": round(output / span_s, 1),
            "in_flight": now.in_flight,
            "running": now.running,
            "waiting": now.waiting,
            "kv_cache_usage": now.kv_cache_usage,
            "ended": dict(ended),
        }
        logger.info("%s%s", text, "" if active else " Idle.", extra={"summary": figures})
