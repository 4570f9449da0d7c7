"""A request's trace. It is made from the timeline when the request ends, so a token costs it nothing."""

import logging
from collections.abc import Callable
from itertools import pairwise

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rayllm.errors import Reason
from rayllm.protocol.request import Event
from rayllm.telemetry.entry import Entry, Phase
from rayllm.telemetry.record import Record

_Attributes = dict[str, str | int | float | bool | list[str]]

_SPANS = {Phase.QUEUED: "queue", Phase.PREFILL: "prefill", Phase.DECODING: "decode", Phase.RECOVERING: "recovery"}
_EVENTS = {Event.PREEMPTED: "preemption", Event.INTERRUPTED: "recovery"}
_NO_ERRORS = (
    Reason.STOP,
    Reason.LENGTH,
    Reason.INVALID_REQUEST,
    Reason.CLIENT_DISCONNECTED,
    Reason.CLIENT_TOO_SLOW,
    Reason.CANCELLED,
)
_OPERATIONS = {"embeddings": "embeddings", "rerank": "rerank", "score": "rerank"}


class Tracer:
    """Has a provider of its own, and leaves the process's global one to Ray."""

    def __init__(self, protocol: str, instance: str) -> None:
        resource = Resource.create({"service.name": "rayllm", "service.instance.id": instance})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("rayllm")
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a client's bad header
        self._propagator = TraceContextTextMapPropagator()

    def export(self, record: Record) -> str | None:
        """Returns the trace's id, if it is sampled."""

        def ns(monotonic_s: float) -> int:
            return round(record.received_at * 1e9) + round((monotonic_s - record.started_s) * 1e9)

        caller = self._propagator.extract(record.trace_context, Context())
        root = self._tracer.start_span(record.route, caller, SpanKind.SERVER, start_time=ns(record.started_s))
        if not root.is_recording():
            return None
        entry = record.entry()
        ended_s = record.started_s + entry.duration_s
        root.set_attributes(_attributes(record, entry))
        if entry.reason not in _NO_ERRORS:
            root.set_attribute("error.type", str(entry.reason))
            root.set_status(StatusCode.ERROR, entry.sentence())
        if record.admitted_s is not None:
            self._engine(record, root, record.admitted_s, ended_s, ns)
        root.end(ns(ended_s))
        return trace.format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is left. Blocks."""
        self._provider.shutdown()

    def _engine(self, record: Record, root: Span, began_s: float, ended_s: float, ns: Callable[[float], int]) -> None:
        engine = self._tracer.start_span("engine", trace.set_span_in_context(root), start_time=ns(began_s))
        inside = trace.set_span_in_context(engine)
        phases = [(at_s, what) for at_s, what in record.marks if isinstance(what, Phase)]
        left_s = began_s
        for (from_s, phase), (until_s, _) in pairwise([*phases, (ended_s, Phase.REPLYING)]):
            if phase in _SPANS:
                self._tracer.start_span(_SPANS[phase], inside, start_time=ns(from_s)).end(ns(until_s))
                left_s = until_s
        for at_s, what in record.marks:
            if isinstance(what, Event):
                engine.add_event(_EVENTS[what], timestamp=ns(at_s))
        engine.end(ns(left_s))


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter()


def _attributes(record: Record, entry: Entry) -> _Attributes:
    attributes: _Attributes = {"http.route": entry.route, "rayllm.request.id": entry.id}
    attributes["rayllm.request.reason"] = str(entry.reason)
    if entry.client_request_id:
        attributes["gen_ai.request.id"] = entry.client_request_id  # as in vLLM
    if entry.model:
        attributes["gen_ai.request.model"] = entry.model
    if (request := record.request) is None:
        return attributes
    attributes |= {
        "gen_ai.operation.name": "text_completion"
        if entry.route == "/v1/completions"
        else _OPERATIONS.get(entry.route.rpartition("/")[2], "chat"),
        "gen_ai.provider.name": "rayllm",
        "gen_ai.request.max_tokens": request.choices[0].max_tokens,
        "gen_ai.request.temperature": request.sampling.temperature,
        "gen_ai.request.top_p": request.sampling.top_p,
        "gen_ai.request.choice.count": len(request.choices),
        "gen_ai.response.id": entry.id,
        "gen_ai.response.finish_reasons": [str(entry.reason)],
        "gen_ai.usage.input_tokens": entry.prompt_tokens,
        "gen_ai.usage.output_tokens": entry.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": entry.cached_tokens,
        "gen_ai.latency.time_in_queue": entry.queue_s,  # these are vLLM's
        "gen_ai.latency.time_in_model_prefill": entry.prefill_s,
        "gen_ai.latency.time_in_model_decode": entry.decode_s,
        "gen_ai.latency.e2e": entry.duration_s,
    }
    if entry.first_token_s is not None:
        attributes["gen_ai.latency.time_to_first_token"] = entry.first_token_s
    return attributes
