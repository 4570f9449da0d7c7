"""Running background responses in an ingress, and going on with those of an ingress that has gone.

Clients read only events that the store has, and the store gets each event together with the tokens that made it.
So the next ingress replays those tokens to the same events, and whatever it generates after them is new to everyone.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rayllm.api.body import parse_body
from rayllm.api.dialect import encode, split_events
from rayllm.api.responses import ResponsesRequest
from rayllm.api.responses_reply import ResponsesReply, failure
from rayllm.config import ServiceConfig
from rayllm.errors import Reason, RequestError
from rayllm.frontend.assemble import Delta
from rayllm.frontend.generate import ServedModel
from rayllm.frontend.replay import ReplayedGeneration
from rayllm.protocol import codec
from rayllm.protocol.request import Output, Request
from rayllm.serve.responses.client import STOPS, StoreClient
from rayllm.serve.responses.journal import Journal
from rayllm.serve.responses.messages import Handover, Origin
from rayllm.serve.responses.store import RUNNING_SHARE
from rayllm.telemetry.entry import Phase
from rayllm.telemetry.event_buffer import EventBuffer
from rayllm.telemetry.record import Record

MAX_INGRESS_LOSSES = 8  # under a response that gains no token, which may be what kills them
_HANDOVER_S = 3.0
_ENDING_COPIES = 5  # of the output: in the last four events, and in the response

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Submission:
    settings: bytes
    request: Request
    checkpoint: str
    created: int


@dataclass(frozen=True, slots=True)
class _Step:
    outputs: list[Output]


def origin_of(request: ResponsesRequest, reply: ResponsesReply) -> Origin:
    """Can block for long."""
    generation = reply.generation
    submission = _Submission(request.settings(), generation.request, generation.model.config.checkpoint, reply.created)
    return Origin(request.stored_input(generation.model), codec.encode(submission))


class BackgroundRunner:
    def __init__(
        self, config: ServiceConfig, store: StoreClient, models: Mapping[str, ServedModel], events: EventBuffer
    ) -> None:
        self.store = store
        self._most_bytes = config.response_store_bytes * RUNNING_SHARE
        self._models = models
        self._events = events
        self._runs: set[asyncio.Task[None]] = set()

    def start(self, adopted: Callable[[Record], None] = lambda record: None) -> None:
        self._adopted = adopted
        self.store.start(self._adopt)

    async def submit(self, reply: ResponsesReply, origin: Origin, record: Record) -> bytes:
        """Take over an admitted generation and its record, and give the response. If this raises, it took neither."""
        journal = Journal(record, origin, split_events(reply.begin()), [], queued := encode(reply.response()))
        await self.store.create(journal)
        record.admit()
        self._spawn(journal, lambda: self._run(journal, reply))
        return queued

    async def close(self) -> None:
        """Give every running response back to the store, for another ingress."""
        self.store.stop_adopting()
        for journal in self.store.journals.values():
            journal.interrupt(RequestError("The server is stopping.", Reason.SHUTDOWN))
        if self._runs:
            await asyncio.wait(self._runs, timeout=_HANDOVER_S)
        self.store.close()

    def _spawn(self, journal: Journal, run: Callable[[], Awaitable[str]]) -> None:
        async def run_and_settle() -> None:
            detail = await run()
            await self.store.settle(journal)
            # Only now, since until the store has the end another ingress may yet reach it, and count it too.
            if journal.reason:
                journal.record.finish(journal.reason, detail)
            else:
                logger.info("%s is left to another ingress, since this one is stopping.", journal.id)
                self._events.forget(journal.record)

        self._runs.add(task := self.store.spawn(run_and_settle()))
        task.add_done_callback(self._runs.discard)

    def _adopt(self, handover: Handover) -> None:
        record = self._events.begin(handover.entry.id, handover.entry.route)
        record.resume(handover.entry)
        self._adopted(record)
        journal = Journal(record, handover.origin, handover.events, handover.steps, handover.response)
        self.store.take_over(journal)
        self._spawn(journal, lambda: self._resume(journal, handover.losses))

    async def _resume(self, journal: Journal, losses: int) -> str:
        record = journal.record
        try:
            if losses >= MAX_INGRESS_LOSSES:
                raise RequestError(f"{losses} ingresses in a row died under this response.", Reason.INGRESS_LOST)
            request, reply = await asyncio.to_thread(self._replay, journal)
        except Exception as cause:
            error = _request_error(cause, journal.id)
            events, journal.response = failure(journal.response, len(journal.events), error)
            journal.events += split_events(events)
            journal.reason = error.reason
            return _loggable(error)
        generation = reply.generation
        record.submit(generation.request, reply.usage)

        async def reopen() -> None:
            await generation.model.backend.limits()
            timeout_s = request.timeout or generation.model.config.request_timeout_s
            left_s = None if timeout_s is None else record.received_at + timeout_s - time.time()
            await generation.open(record.tenant or "", request.priority, left_s)

        return await self._run(journal, reply, reopen)

    def _replay(self, journal: Journal) -> tuple[ResponsesRequest, ResponsesReply]:
        (submission,) = codec.MessageDecoder[_Submission](_Submission).feed(journal.origin.submission)
        replaced = RequestError("The model was replaced or removed while the response ran.", Reason.SHUTDOWN)
        model = self._models.get(journal.record.model or "")
        if model is None or model.config.checkpoint != submission.checkpoint:
            raise replaced
        request = parse_body(ResponsesRequest, submission.settings)
        generation = ReplayedGeneration(submission.request, request.job(), model)
        reply = request.reply(generation)
        reply.created = submission.created
        events, steps = [reply.begin()], codec.MessageDecoder[_Step](_Step)
        for frame in journal.steps:
            (step,) = steps.feed(frame)
            events.append(_render(journal, reply, generation.replay(step.outputs)))
        if b"".join(events) != b"".join(journal.events):  # another chat template can read the same tokens otherwise
            raise replaced
        return request, reply

    async def _run(
        self, journal: Journal, reply: ResponsesReply, reopen: Callable[[], Awaitable[None]] | None = None
    ) -> str:
        """Until the response ends, or must leave. Gives what the log may say of a failure."""
        generating = asyncio.create_task(self._generate(journal, reply, reopen))
        either: list[asyncio.Future[Any]] = [generating, journal.interruption]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            generating.cancel()
            await asyncio.wait([generating])
            reply.generation.close()
        cause = journal.interruption.result() if generating.cancelled() else generating.exception()
        if cause is None:
            return ""
        error = _request_error(cause, journal.id)
        if error.reason is Reason.SHUTDOWN:  # of this ingress, and not of the model's replicas
            self.store.stop_adopting()
            journal.leaving = True
            return ""
        _end(journal, reply, reply.cancel() if error.reason is Reason.CANCELLED else reply.fail(error), error.reason)
        return _loggable(error)

    async def _generate(
        self, journal: Journal, reply: ResponsesReply, reopen: Callable[[], Awaitable[None]] | None
    ) -> None:
        generation, record = reply.generation, journal.record
        outputs: list[Output] = []

        def observe(seen: list[Output]) -> None:
            record.observe(seen)
            outputs.extend(output._replace(request_id="") for output in seen if output.note is None)

        if reopen:
            await reopen()
        while not generation.assembler.done:
            if journal.size + journal.ending_bytes > self._most_bytes:  # the store may be down, or a write behind
                raise RequestError(STOPS[Reason.OVERLOADED], Reason.OVERLOADED)
            status = reply.status
            events = _render(journal, reply, await generation.read(observe))
            journal.add(codec.encode(_Step(outputs)), split_events(events))
            outputs.clear()
            if reply.status != status and not generation.assembler.done:
                journal.response = encode(reply.response())
            self.store.changed(journal)
        # With no await after the last step, a store never has that step without the end.
        record.enter(Phase.REPLYING)
        _end(journal, reply, reply.end(), Reason.STOP if reply.status == "completed" else Reason.LENGTH)


def _render(journal: Journal, reply: ResponsesReply, deltas: list[Delta]) -> bytes:
    journal.ending_bytes += _ENDING_COPIES * reply.size(deltas)
    return reply.update(deltas)


def _end(journal: Journal, reply: ResponsesReply, events: bytes, reason: Reason) -> None:
    journal.events += split_events(events)
    journal.response, journal.reason = encode(reply.response()), reason


def _loggable(error: RequestError) -> str:
    """A message about a client's mistake can quote the client."""
    return "" if error.reason in (Reason.CANCELLED, Reason.INVALID_REQUEST) else repr(error.message[:300])


def _request_error(cause: BaseException, response_id: str) -> RequestError:
    if isinstance(cause, RequestError):
        return cause
    logger.error("%s met a fault in rayllm.", response_id, exc_info=cause)
    problem = f"The server met an internal error. Its log has the cause, under {response_id}."
    return RequestError(problem, Reason.REQUEST_FAILED)
