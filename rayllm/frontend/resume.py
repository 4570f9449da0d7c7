"""Resuming: a backend that wraps another, so that the loss of a replica is only a pause."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rayllm.errors import Reason, RequestError
from rayllm.frontend.backend import Backend, Relay, TokenStream
from rayllm.protocol.request import Choice, CrashRecord, Event, KVSource, Limits, Note, Output, Request

MAX_LOSSES_WITHOUT_TOKEN = 16  # replicas that may die under it; the search for poison among 4,096 takes as many
_RETRY_S = (0.0, 0.02, 0.05, 0.1, 0.25, 0.5)


class Interrupted(Exception):
    """Raised by the wrapped backend's `open` and `read`: this attempt is over, and another may succeed."""

    def __init__(
        self,
        lost_replica: str | None = None,
        recovered: Callable[[], None] = lambda: None,
        kv_source: KVSource | None = None,
    ) -> None:
        super().__init__(lost_replica)
        self.kv_source = kv_source  # the replica that handed it back, if that still has its blocks
        self.lost_replica = lost_replica  # None if it was handed back in good order, or never admitted
        self.recovered = recovered  # to be called once, when the request has moved on or ended


@dataclass(slots=True)
class _ChoiceState:
    choice: Choice
    tokens: list[int] = field(default_factory=list)
    ran: bool = False  # it has left a replica's queue, since the last orderly hand-over


class ResumingBackend:
    def __init__(self, inner: Backend, timeout_s: float) -> None:
        self._inner = inner
        self._timeout_s = timeout_s

    async def limits(self) -> Limits:
        return await self._inner.limits()

    async def open(self, request: Request) -> TokenStream:
        stream = _ResumingStream(self._inner, request, self._timeout_s)
        await stream.connect()
        return stream


class _ResumingStream:
    """The sampler holds no state, so the tokens delivered so far are all that another engine needs to go on."""

    def __init__(self, backend: Backend, request: Request, timeout_s: float) -> None:
        self._backend = backend
        self._request = request
        self._timeout_s = timeout_s
        self._deadline = math.inf if request.timeout_s is None else time.monotonic() + request.timeout_s
        self._admitted = request.resumed
        self._open = {choice.index: _ChoiceState(choice) for choice in request.choices}
        self._attempt: TokenStream | None = None
        self._relay: Relay | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._crash_record: CrashRecord | None = None
        self._kv_source: KVSource | None = None
        self._outages: list[Interrupted] = []  # since the last token

    async def connect(self) -> None:
        tries, left_s = 0, self._deadline - time.monotonic()
        try:
            async with asyncio.timeout(min(self._timeout_s, left_s)):
                while self._attempt is None:
                    request = self._remainder()
                    try:
                        self._attempt = await self._backend.open(request)
                    except Interrupted:
                        await asyncio.sleep(_RETRY_S[min(tries, len(_RETRY_S) - 1)])
                        tries += 1
        except TimeoutError:
            if left_s < self._timeout_s:
                problem = "The request's deadline passed while it waited for a replica of the model."
                raise RequestError(problem, Reason.DEADLINE_EXCEEDED) from None
            problem = f"No replica of the model could take the request within {self._timeout_s:g} s. Try again later."
            raise RequestError(problem, Reason.ENGINE_UNAVAILABLE) from None
        self._admitted = True
        self._attempt.relay(self._record_and_relay)
        for choice in request.choices:
            if choice.index not in self._open:  # dropped meanwhile
                self._attempt.drop(choice.index)

    async def read(self) -> list[Output]:
        while True:
            if self._attempt is None:
                self._connecting = self._connecting or asyncio.create_task(self.connect())
                await asyncio.shield(self._connecting)  # a reader that stops waiting must not cancel the reconnection
                assert self._attempt is not None
            try:
                outputs = await self._attempt.read()
            except Interrupted as outage:
                self._interrupted(outage)
                return [Output(self._request.id, next(iter(self._open), 0), note=Note(Event.INTERRUPTED))]
            if wanted := self._record(outputs):
                return wanted

    def relay(self, relay: Relay) -> None:
        self._relay = relay

    def drop(self, choice: int) -> None:
        self._open.pop(choice, None)
        if self._attempt is not None:
            self._attempt.drop(choice)

    def close(self) -> None:
        if self._connecting is not None and not self._connecting.cancel() and not self._connecting.cancelled():
            self._connecting.exception()  # marks a failure that no read has seen as handled
        if self._attempt is not None:
            self._attempt.close()
        self._relay = None  # it refers back to this
        self._recovered()

    def _remainder(self) -> Request:
        choices = (
            replace(
                each.choice,
                output=(*each.choice.output, *each.tokens),
                crash_record=self._crash_record if each.ran else None,
            )
            for each in self._open.values()
        )
        timeout_s = None if self._request.timeout_s is None else self._deadline - time.monotonic()
        return replace(
            self._request,
            choices=tuple(choices),
            timeout_s=timeout_s,
            resumed=self._admitted,
            kv_source=self._kv_source,
        )

    def _record(self, outputs: list[Output]) -> list[Output]:
        wanted = []
        for output in outputs:
            if output.note is not None and output.note.crash_record:
                self._crash_record = output.note.crash_record
                continue
            progress = self._open.get(output.choice)
            if progress is None:
                continue
            wanted.append(output)
            if output.note is not None:
                progress.ran |= output.note.event is Event.STARTED
                continue
            progress.tokens += output.tokens
            if output.reason is not None:
                del self._open[output.choice]
            if self._outages:
                self._recovered()
        return wanted

    def _record_and_relay(self, choice: int, tokens: list[int]) -> bool:
        progress = self._open.get(choice)
        if progress is None or self._outages or self._relay is None or not self._relay(choice, tokens):
            return False
        progress.tokens += tokens
        return True

    def _interrupted(self, outage: Interrupted) -> None:
        assert self._attempt is not None
        self._attempt.close()
        self._attempt = self._connecting = None
        lost, self._kv_source = outage.lost_replica is not None, outage.kv_source
        if lost:
            self._outages.append(outage)
        self._crash_record = (self._crash_record or CrashRecord()) if lost else None
        for progress in self._open.values():
            # A queued choice may have killed its replica before its STARTED note was sent, so it is exempt only once.
            progress.ran = lost and (progress.ran or len(self._outages) > 1)
        if len(self._outages) >= MAX_LOSSES_WITHOUT_TOKEN:
            problem = f"{len(self._outages)} replicas in a row died before they could serve this request."
            raise RequestError(problem, Reason.ENGINE_UNAVAILABLE)

    def _recovered(self) -> None:
        while self._outages:
            self._outages.pop().recovered()
