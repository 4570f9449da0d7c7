"""An open request's timeline in its ingress, and the one place where it ends."""

import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from rayllm.errors import Reason
from rayllm.protocol.request import Event, Note, Output, Request, Usage
from rayllm.telemetry.entry import Entry, Phase
from rayllm.telemetry.metrics_delta import MetricsDelta

logger = logging.getLogger("rayllm.requests")

CANCELLED_BY_ADMIN = "An admin of the server cancelled the request."

_SERVERS_FAULTS = (
    Reason.REQUEST_FAILED,
    Reason.POISON_REQUEST,
    Reason.ENGINE_UNAVAILABLE,
    Reason.INGRESS_LOST,
    Reason.PROXY_LOST,
)
_CLIENT_ID = re.compile(r"[!-~]{1,128}")
_DECODING, _GAPS = Phase.DECODING, "inter_token_latency_seconds"
_MARKS_KEPT = 128  # for a trace; a request that is preempted without end must not grow without end


class RecordSink(Protocol):
    metrics: MetricsDelta

    def close(self, record: "Record") -> Entry: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def log_end(entry: Entry, routine: bool = False) -> None:
    level = logging.WARNING if entry.reason in _SERVERS_FAULTS else logging.DEBUG if routine else logging.INFO
    if logger.isEnabledFor(level):
        logger.log(level, "%s", entry.line(), extra={"request": entry.document()})


class Record:
    """Times are taken where the client's are: as the engine's outputs reach the ingress."""

    def __init__(self, request_id: str, route: str, sink: RecordSink, routine: bool = False) -> None:
        self.id = request_id
        self.client_request_id: str | None = None
        self.route = route
        self.routine = routine  # a probe or a listing: it is logged and counted only if the server refuses or fails it
        self.tenant: str | None = None
        self.model: str | None = None
        self.streams = False
        self.replicas: tuple[str, ...] = ()
        self.cancel: Callable[[], None] | None = None  # whoever runs the request sets it, for an admin
        self.release: Callable[[Record], None] | None = None  # called as it leaves this ingress
        self.request: Request | None = None
        self.trace_context: dict[str, str] = {}
        self.trace_id: str | None = None
        self.reason: Reason | None = None
        self.phase = Phase.RECEIVING
        self.received_at = time.time()
        self.started_s = self._entered_s = monotonic()
        self.admitted_s: float | None = None
        self.marks: list[
            tuple[float, Phase | Event]
        ] = []  # when it entered each phase, or was preempted or interrupted
        self._sink = sink
        self._usage: Usage | None = None
        self._detail = ""
        self._ended_s: float | None = None
        self._spent_s: defaultdict[Phase, float] = defaultdict(float)
        self._first_token_s: float | None = None
        self._last_token_s: dict[int, float] = {}  # by choice
        self._running: set[int] = set()
        self._ahead: int | None = None
        self._preemptions = self._recoveries = 0
        self._interrupted = False
        self._observed = 0  # output tokens
        self._counted = (0, 0, 0)  # prompt, cached and output tokens

    def take_client_id(self, text: str) -> None:
        """The first that is fit for a header and a log line counts. It is never a key: a client may repeat it."""
        if self.client_request_id is None and _CLIENT_ID.fullmatch(text):
            self.client_request_id = text

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase and self.reason is None:
            now = monotonic()
            self._spent_s[self.phase] += now - self._entered_s
            self.phase, self._entered_s = phase, now
            self._mark(phase, now)

    def submit(self, request: Request, usage: Usage) -> None:
        self.request, self._usage, self._observed = request, usage, usage.completion_tokens
        self.enter(Phase.ADMISSION)

    def admit(self) -> None:
        self.enter(Phase.QUEUED)
        self.admitted_s = self._entered_s

    def resume(self, entry: Entry) -> None:
        """Go on from the last that the collector heard from another ingress, all of which has been counted."""
        self.tenant, self.model, self.received_at = entry.tenant, entry.model, entry.received_at
        self.client_request_id, self.replicas = entry.client_request_id, entry.replicas
        self.started_s = self.admitted_s = monotonic() - max(time.time() - entry.received_at, entry.duration_s)
        self.phase, self._entered_s = Phase.RECOVERING, self.started_s + entry.duration_s
        self._spent_s |= {Phase.QUEUED: entry.queue_s, Phase.PREFILL: entry.prefill_s}
        self._spent_s |= {Phase.DECODING: entry.decode_s, Phase.RECOVERING: entry.recovery_s}
        self._usage = Usage(entry.prompt_tokens, entry.output_tokens, entry.cached_tokens)
        self._preemptions, self._recoveries, self._interrupted = entry.preemptions, entry.recoveries, True
        if entry.first_token_s is not None:
            self._first_token_s, self._last_token_s[0] = entry.first_token_s, self._entered_s
            self._counted = entry.prompt_tokens, entry.cached_tokens, entry.output_tokens

    def observe(self, outputs: Sequence[Output]) -> None:
        """Call this once the usage has counted their tokens, which leaves out any that came after a stop string."""
        now, timed = monotonic(), dict[int, bool]()  # by choice: whether its first output here has a token
        for output in outputs:
            if output.note is not None:
                self._note(output.note, output.choice)
                continue
            if self.phase is not _DECODING:
                self._decoding(now)
            if output.choice not in timed:
                timed[output.choice] = bool(output.tokens)
                self._observe_gap(output.choice, now)
            if output.reason is not None:
                self._running.discard(output.choice)
        if self._usage is not None:
            self._observe_together(self._usage.completion_tokens - self._observed - sum(timed.values()))
            self._observed = self._usage.completion_tokens

    def observe_tokens(self, choice: int, count: int) -> None:
        """Likewise, for one output that has only tokens. Nearly every token comes this way."""
        now = monotonic()
        if self.phase is not _DECODING:
            self._decoding(now)
        self._observe_gap(choice, now)
        self._observed += count
        if count > 1:
            self._observe_together(count - 1)

    def stop_clock(self) -> None:
        """The request is over, but its reason is not yet known."""
        self._ended_s = self._ended_s or monotonic()

    def finish(self, reason: Reason, detail: str = "") -> None:
        """The first call ends the request: it is counted, traced and logged. Later ones do nothing."""
        if self.reason is not None:
            return
        self.reason, self._detail, self._ended_s = reason, detail, self._ended_s or monotonic()
        self.routine = self.routine and reason in (Reason.STOP, Reason.CLIENT_DISCONNECTED)
        if not self.routine:
            self._count_end()
        log_end(self._sink.close(self), self.routine)

    def count_tokens(self) -> None:
        """Add to the counters what the request has gained since the last call."""
        if (usage := self._usage) and self._first_token_s is not None:
            before = self._counted
            # After `resume`, it may be behind what was counted.
            self._counted = (
                usage.prompt_tokens,
                max(usage.cached_tokens, before[1]),
                max(usage.completion_tokens, before[2]),
            )
            gained = (now - then for now, then in zip(self._counted, before, strict=True))
            self._sink.metrics.count_tokens(self.model, self.tenant, *gained)

    def entry(self) -> Entry:
        now, usage, spent_s = self._ended_s or monotonic(), self._usage, self._spent_s.copy()
        spent_s[self.phase] += now - self._entered_s
        heard_s = max(self._last_token_s.values(), default=self.started_s) if self.streams else self.started_s
        return Entry(
            self.id,
            self.route,
            self.tenant,
            self.model,
            self.received_at,
            self.phase,
            self.reason,
            self._detail,
            duration_s=now - self.started_s,
            silence_s=0.0 if self.phase in (Phase.RECEIVING, Phase.REPLYING) else now - heard_s,
            queue_s=spent_s[Phase.ADMISSION] + spent_s[Phase.QUEUED],
            prefill_s=spent_s[Phase.PREFILL],
            decode_s=spent_s[Phase.DECODING],
            recovery_s=spent_s[Phase.RECOVERING],
            first_token_s=self._first_token_s,
            ahead=self._ahead if self.phase is Phase.QUEUED else None,
            prompt_tokens=usage.prompt_tokens if usage else 0,
            output_tokens=max(usage.completion_tokens, 0 if self.reason else self._counted[2]) if usage else 0,
            cached_tokens=usage.cached_tokens if usage else 0,
            preemptions=self._preemptions,
            recoveries=self._recoveries,
            trace_id=self.trace_id,
            client_request_id=self.client_request_id,
            replicas=self.replicas,
        )

    def _note(self, note: Note, choice: int) -> None:
        counters, model = self._sink.metrics.counters, self.model or ""
        if note.event in (Event.ADMITTED, Event.QUEUED):
            self._ahead = note.ahead
            if note.replica and note.replica not in self.replicas[-1:]:
                self.replicas = (*self.replicas[-_MARKS_KEPT:], note.replica)
            if not self._running:
                self.enter(Phase.QUEUED)
        elif note.event is Event.STARTED:
            if not self._running:
                self.enter(Phase.PREFILL)
            self._running.add(choice)
            if self._interrupted:
                self._interrupted = False
                self._recoveries += 1
                counters["requests_resumed", model] += 1
        elif note.event is Event.PREEMPTED:
            self._preemptions += 1
            counters["num_preemptions", model] += 1
            self._mark(note.event, monotonic())
            self._running.discard(choice)
            if not self._running:
                self._ahead = None
                self.enter(Phase.QUEUED)
        elif note.event is Event.INTERRUPTED and self.phase is not Phase.RECOVERING:
            self._interrupted = True
            self._running.clear()
            self._mark(note.event, monotonic())
            self.enter(Phase.RECOVERING)

    def _decoding(self, now: float) -> None:
        self.enter(Phase.DECODING)
        if self._first_token_s is None:
            self._first_token_s = now - self.started_s
            self._sink.metrics.histogram("time_to_first_token_seconds", self.model or "").observe(self._first_token_s)

    def _observe_gap(self, choice: int, now: float) -> None:
        if (before := self._last_token_s.get(choice)) is not None:
            self._sink.metrics.histogram(_GAPS, self.model or "").observe(now - before)
        self._last_token_s[choice] = now

    def _observe_together(self, tokens: int) -> None:
        """Each of these came at the same time as the token before it."""
        if tokens > 0:
            self._sink.metrics.histogram(_GAPS, self.model or "").observe(0.0, tokens)

    def _mark(self, what: Phase | Event, now: float) -> None:
        if len(self.marks) < _MARKS_KEPT:
            self.marks.append((now, what))

    def _count_end(self) -> None:
        metrics, model, reason = self._sink.metrics, self.model or "", str(self.reason)
        metrics.count_end(model, self.tenant, reason)
        if self.admitted_s is None:
            return
        self.count_tokens()
        entry = self.entry()
        values = {
            "e2e_request_latency_seconds": entry.duration_s,
            "request_queue_time_seconds": entry.queue_s,
            "request_prompt_tokens": entry.prompt_tokens,
            "request_generation_tokens": entry.output_tokens,
        }
        if entry.first_token_s is not None:
            values["request_prefill_time_seconds"] = entry.prefill_s
            values["request_decode_time_seconds"] = entry.decode_s
            values["request_inference_time_seconds"] = entry.prefill_s + entry.decode_s
            if (gaps := entry.output_tokens / len(self._last_token_s) - 1) > 0:
                span_s = max(self._last_token_s.values()) - self.started_s - entry.first_token_s
                values["request_time_per_output_token_seconds"] = span_s / gaps
        for name, value in values.items():
            metrics.histogram(name, model).observe(value)
        if self.reason in (Reason.STOP, Reason.LENGTH):
            metrics.counters["request_success", model, reason] += 1
