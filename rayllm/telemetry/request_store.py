"""The service's recent requests and its totals. It has no I/O but the log, and Unix time is an argument."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain, islice

from rayllm.errors import Reason
from rayllm.protocol.health import Cause, EngineStatus, Recovery, Scope, State
from rayllm.telemetry.entry import Entry
from rayllm.telemetry.event_buffer import EventBatch
from rayllm.telemetry.metrics_delta import COUNTERS, HISTOGRAMS, MetricsDelta
from rayllm.telemetry.record import log_end

_IDS_KEPT = 1024  # of lost ingresses, and of each model's replicas and recoveries
_LIMITED_SHARE = 0.05  # of the records, for those refused at a key's limit: a flood must not push out the rest


@dataclass(frozen=True, slots=True)
class ModelHealth:
    state: State = State.LOADING
    supervised: bool = False
    engines: Mapping[str, EngineStatus] = field(default_factory=dict)  # by replica; none while the supervisor is down
    recoveries: tuple[Recovery, ...] = ()

    @property
    def responsive(self) -> dict[str, EngineStatus]:
        """The engines whose figures are current."""
        return {name: engine for name, engine in self.engines.items() if engine.state is not State.UNRESPONSIVE}


@dataclass(frozen=True, slots=True)
class Totals:
    metrics: MetricsDelta
    received: int
    in_flight: int
    ingresses: int


@dataclass(slots=True)
class _IngressRequests:
    batches: int = 0
    open: dict[str, Entry] = field(default_factory=dict)
    endings: dict[str, Entry] = field(default_factory=dict)  # of open requests, known from the response store


class RequestStore:
    def __init__(self, models: Iterable[str], capacity: int, now: float) -> None:
        self.metrics = MetricsDelta()
        self.health = {model: ModelHealth() for model in models}
        self._capacity = capacity
        self._started_at = now
        self._ingresses: dict[str, _IngressRequests] = {}  # by ingress
        self._lost: dict[str, None] = {}
        self._detached: dict[str, Entry] = {}  # open requests that outlive their ingress
        self._ended: OrderedDict[str, Entry] = OrderedDict()
        self._limited: deque[str] = deque()
        self._by_client_id: dict[tuple[str | None, str], Entry] = {}  # the latest to arrive, of those in `_ended`
        self._engines: dict[str, dict[str, MetricsDelta]] = {}  # by model and replica: what has been counted of it
        self._recoveries: dict[str, dict[str, None]] = {model: {} for model in self.health}
        self._start_at_zero()

    def take(self, ingress: str, batch: EventBatch) -> None:
        """A batch counts once, however often it comes."""
        if ingress in self._lost:
            return
        requests = self._ingresses.setdefault(ingress, _IngressRequests())
        if batch.number <= requests.batches:
            return
        requests.batches = batch.number
        self.metrics.add(batch.metrics)
        if batch.complete:
            requests.open.clear()
        for entry in batch.open:
            (self._detached if entry.id in self._detached else requests.open)[entry.id] = entry
        for entry in batch.ended:
            requests.open.pop(entry.id, None)
            self._detached.pop(entry.id, None)
            self._keep(entry)
        requests.endings = {name: entry for name, entry in requests.endings.items() if name in requests.open}

    def detach(self, entry: Entry) -> None:
        """The request stays open if its ingress is lost, and any other may report on it."""
        if entry.id not in self._ended and entry.id not in self._detached:
            known = [requests.open.pop(entry.id) for requests in self._ingresses.values() if entry.id in requests.open]
            self._detached[entry.id] = known[0] if known else entry

    def attach(self, ingress: str, request_id: str, ending: Entry | None = None) -> None:
        """No other ingress will take the request. If this one is lost before it has reported the end, that stands."""
        if entry := self._detached.pop(request_id, None):
            requests = self._ingresses.setdefault(ingress, _IngressRequests())
            requests.open[request_id] = entry
            if ending:
                requests.endings[request_id] = ending

    def lose(self, ingress: str, now: float) -> None:
        """The ingress is known to be dead, so nothing else can end its requests."""
        self._lost[ingress] = None
        _trim(self._lost)
        requests = self._ingresses.pop(ingress, _IngressRequests())
        for entry in requests.open.values():
            if ending := requests.endings.get(entry.id):
                self._count_rest(entry, ending)
            entry = ending or entry._replace(
                reason=Reason.INGRESS_LOST, duration_s=max(entry.duration_s, now - entry.received_at)
            )
            self.metrics.count_end(entry.model, entry.tenant, str(entry.reason))
            self._keep(entry)
            log_end(entry)

    def observe(self, model: str, health: ModelHealth) -> None:
        """Engines keep totals of their own. Only their growth is added, so a replica's loss takes nothing away."""
        self.health[model] = health
        if not health.supervised:
            return
        first = model not in self._engines  # earlier totals were counted by the collector's last process
        known = self._engines.setdefault(model, {})
        for replica, engine in health.engines.items():
            counted = known[replica] = known.pop(replica, MetricsDelta())
            for key, total in _engine_totals(model, engine):
                growth = max(total - counted.counters[key], 0)
                counted.counters[key] += growth
                self.metrics.counters[key] += 0 if first else growth
        _trim(known)
        seen = self._recoveries[model]
        for recovery in health.recoveries:
            if recovery.id not in seen and recovery.ended_at >= self._started_at:
                seen[recovery.id] = None
                self.metrics.histogram("recovery_seconds", model).observe(recovery.pause_s + recovery.recompute_s)
                if recovery.scope is Scope.REPLICA:
                    self.metrics.counters["restarts", model, Cause.REPLICA_LOST.value] += 1
        _trim(seen)

    def find(self, request_id: str, tenant: str | None) -> Entry | None:
        """By the server's id, or else the latest request that the client gave this id. None is every tenant."""
        places = (self._ended, self._detached, *(requests.open for requests in self._ingresses.values()))
        entry = next((place[request_id] for place in places if request_id in place), None)
        if entry and tenant in (None, entry.tenant):
            return entry
        ended = self._by_client_id.values() if tenant is None else [self._by_client_id.get((tenant, request_id))]
        named = (each for each in chain(self.open_entries(), ended) if each and each.client_request_id == request_id)
        own = (each for each in named if tenant in (None, each.tenant))
        return max(own, key=lambda each: each.received_at, default=None)

    def recent(self, tenant: str | None, count: int) -> list[Entry]:
        return list(islice((each for each in reversed(self._ended.values()) if tenant in (None, each.tenant)), count))

    def oldest_open(self, tenant: str | None, count: int) -> list[Entry]:
        own = (each for each in self.open_entries() if tenant in (None, each.tenant))
        return heapq.nsmallest(count, own, key=lambda each: each.received_at)

    def open_entries(self) -> Iterator[Entry]:
        return chain(self._detached.values(), *(requests.open.values() for requests in self._ingresses.values()))

    @property
    def in_flight(self) -> int:
        return len(self._detached) + sum(len(requests.open) for requests in self._ingresses.values())

    def totals(self) -> Totals:
        """A batch brings a request's end and its count together, so each request is in exactly one of the two."""
        ended = sum(count for key, count in self.metrics.counters.items() if key[0] == "requests_ended")
        return Totals(deepcopy(self.metrics), self.in_flight + ended, self.in_flight, len(self._ingresses))

    def _count_rest(self, reported: Entry, ending: Entry) -> None:
        """What an ingress would have counted between its last report on a request and that request's end."""
        counters, model = self.metrics.counters, ending.model or ""
        if ending.reason in (Reason.STOP, Reason.LENGTH):
            counters["request_success", model, str(ending.reason)] += 1
        if reported.first_token_s is not None:
            self.metrics.count_tokens(model, ending.tenant, 0, 0, max(ending.output_tokens - reported.output_tokens, 0))
        elif ending.first_token_s is not None:
            tokens = ending.prompt_tokens, ending.cached_tokens, ending.output_tokens
            self.metrics.count_tokens(model, ending.tenant, *tokens)

    def _keep(self, entry: Entry) -> None:
        if entry.tenant is None:  # no key could read it, and it must not push out those that one can
            return
        self._ended[entry.id] = entry
        if entry.client_request_id:
            key = entry.tenant, entry.client_request_id
            known = self._by_client_id.get(key, entry)
            self._by_client_id[key] = entry if entry.received_at >= known.received_at else known
        if entry.reason is Reason.RATE_LIMITED:
            self._limited.append(entry.id)
            if len(self._limited) > self._capacity * _LIMITED_SHARE + 1:
                self._forget(self._limited.popleft())
        if len(self._ended) > self._capacity:
            self._forget(next(iter(self._ended)))

    def _forget(self, request_id: str) -> None:
        if entry := self._ended.pop(request_id, None):
            key = entry.tenant, entry.client_request_id or ""
            if key in self._by_client_id and self._by_client_id[key].id == request_id:
                del self._by_client_id[key]

    def _start_at_zero(self) -> None:
        """Prometheus misses the first increase of a series that it has not seen before."""
        values: dict[str, Iterable[str]] = {"reason": Reason, "finished_reason": ("stop", "length"), "cause": Cause}
        values["position"] = values["key_name"] = ()  # which only an engine, or an ingress, knows
        for model in self.health:
            for name, (labels, _) in COUNTERS.items():
                for rest in [(str(value),) for value in values[labels[0]]] if labels else [()]:
                    self.metrics.counters[name, model, *rest] = 0
            for name in HISTOGRAMS:
                self.metrics.histogram(name, model)
        for reason in (Reason.INVALID_REQUEST, Reason.CLIENT_DISCONNECTED, Reason.CLIENT_TOO_SLOW):
            self.metrics.counters["requests_ended", "", reason.value] = 0


def _engine_totals(model: str, engine: EngineStatus) -> Iterator[tuple[tuple[str, ...], int]]:
    yield ("recomputed_tokens", model), engine.recomputed_tokens
    yield ("swapped_in_tokens", model), engine.swapped_in_tokens
    yield ("kv_transferred_tokens", model), engine.kv_transferred_tokens
    yield ("kv_transfer_failures", model), engine.kv_transfer_failures
    for cause, count in engine.restart_causes:
        yield ("restarts", model, cause.value), count
    if drafted := engine.speculation:
        yield ("spec_decode_num_drafts", model), drafted.drafts
        yield ("spec_decode_num_draft_tokens", model), drafted.draft_tokens
        yield ("spec_decode_num_accepted_tokens", model), sum(drafted.accepted_by_position)
        for position, count in enumerate(drafted.accepted_by_position):
            yield ("spec_decode_num_accepted_tokens_per_pos", model, str(position)), count


def _trim(table: dict[str, None] | dict[str, MetricsDelta]) -> None:
    while len(table) > _IDS_KEPT:
        del table[next(iter(table))]
