"""One ingress's requests and counts, until the collector has them."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from rayllm.telemetry.entry import Entry, Phase
from rayllm.telemetry.metrics_delta import MetricsDelta
from rayllm.telemetry.record import Record

UNSENT_KEPT = 4096  # ended requests, while the collector is down. Older ones are still counted


@dataclass(frozen=True, slots=True)
class EventBatch:
    number: int  # from 1. A batch is sent again, unchanged, until it is acknowledged
    metrics: MetricsDelta  # since the batch before
    ended: list[Entry]
    open: list[Entry]
    complete: bool  # `open` has every open request, not only those that have changed phase

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples are pickled several times as fast as named ones."""
        return _batch, (self.number, self.metrics, self.ended, list(map(tuple, self.open)), self.complete)


def _batch(number: int, metrics: MetricsDelta, ended: list[Entry], rows: list[Any], complete: bool) -> EventBatch:
    return EventBatch(number, metrics, ended, list(map(tuple.__new__, repeat(Entry), rows)), complete)


class EventBuffer:
    """`trace` exports a request that has ended, and gives its trace's id."""

    def __init__(self, trace: Callable[[Record], str | None] | None = None) -> None:
        self.metrics = MetricsDelta()
        self.trace = trace
        self.wake: Callable[[], None] = lambda: None  # called when it stops being `empty`
        self._open: dict[Record, Phase | None] = {}  # with the phase that the collector knows
        self._ended: deque[Entry] = deque(maxlen=UNSENT_KEPT)
        self._batches = 0

    @property
    def empty(self) -> bool:
        return not (self._open or self._ended)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    @property
    def has_updates(self) -> bool:
        return bool(self._ended) or any(record.phase is not known for record, known in self._open.items())

    def begin(self, request_id: str, route: str, routine: bool = False) -> Record:
        record = Record(request_id, route, self, routine)
        if not routine:
            self._wake_if_empty()
            self._open[record] = None
        return record

    def close(self, record: Record) -> Entry:
        self.forget(record)
        if record.routine:
            return record.entry()
        if self.trace:
            record.trace_id = self.trace(record)
        self._wake_if_empty()
        self._ended.append(entry := record.entry())
        return entry

    def forget(self, record: Record) -> None:
        """The request has ended, or goes on in another ingress, which will end it."""
        self._open.pop(record, None)
        release, record.release, record.cancel = record.release, None, None
        if release:
            release(record)

    def cancel(self, request_ids: Collection[str]) -> None:
        for record in [each for each in self._open if each.id in request_ids] if request_ids else ():
            if record.cancel:
                record.cancel()

    def batch(self, complete: bool) -> EventBatch:
        complete = complete or len(self._ended) == UNSENT_KEPT  # else a request whose end was dropped would stay open
        records = [record for record, known in self._open.items() if complete or record.phase is not known]
        for record in records:
            record.count_tokens()
            self._open[record] = record.phase
        self._batches += 1
        batch = EventBatch(self._batches, self.metrics, list(self._ended), [each.entry() for each in records], complete)
        self.metrics = MetricsDelta()
        self._ended.clear()
        return batch

    def _wake_if_empty(self) -> None:
        if self.empty:
            self.wake()
