"""One HTTP request and its reply: the client's side of it, with all the ways in which a client can go quiet."""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cached_property
from time import monotonic

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from rayllm.api.dialect import KEEP_ALIVE, GenerationRequest, Json, encode
from rayllm.api.errors import openai_error, status_of
from rayllm.config import ServiceConfig
from rayllm.errors import Reason, RequestError
from rayllm.serve.ingress.http.eager import start_eagerly
from rayllm.serve.ingress.http.write_batcher import WriteBatcher
from rayllm.serve.proxy.haproxy_config import CLIENT_ID_HEADER
from rayllm.serve.teams.keys import Team
from rayllm.telemetry.entry import Phase
from rayllm.telemetry.record import CANCELLED_BY_ADMIN, Record

KEEP_ALIVE_S = 5.0
PROXY_DIED = "rayllm.proxy_died"  # in the scope of a request that came through a proxy: an async call that says so
_MIN_KEEP_ALIVE_S = 0.1

logger = logging.getLogger(__name__)

_Headers = Iterable[tuple[bytes, bytes]]
_PIECE_BYTES = 1 << 18  # the server buffers whatever it is given, so a large reply goes in pieces
_LOGGED_BYTES = 4096
_EVENT_STREAM = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_CHARSET = re.compile(r'charset="?([\w-]+)')
_FIELD = re.compile(r"\w+")
_finishing: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive


class Exchange:
    """Two tasks watch over the handler, one for a hang-up and one for the time, so that a chunk costs neither."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, config: ServiceConfig, record: Record) -> None:
        self.scope = scope
        self.headers = Headers(scope=scope)
        self.record = record
        self._first_record = record  # a background response takes it, and leaves the connection another
        record.take_client_id(self.headers.get(CLIENT_ID_HEADER, self.headers.get("x-request-id", "")))
        self.error_body: Callable[[RequestError], Json] = openai_error
        self.error_event: Callable[[RequestError], bytes] = GenerationRequest.error_event
        self.error_headers: _Headers = ()
        self.reply_headers: list[tuple[bytes, bytes]] = []  # of any reply
        self.team = Team()
        self.keep_alive: Callable[[], bytes] = lambda: KEEP_ALIVE
        self._receive = receive
        self._send = send
        self._config = config
        self._interruption = asyncio.timeout(None)
        self._interrupted_for: Reason | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._streams = False
        self._started = False
        self._ending = False
        self.sending = False
        self._unsent: bytes | memoryview = b""  # the rest of a write that has begun
        self._queued = b""  # by `write_soon`
        self._blocked: asyncio.Future[None] | None = None  # a send of what was queued, which waits for the client
        self._last_send_s = monotonic()

    @property
    def charset(self) -> str:
        match = _CHARSET.search(self.headers.get("content-type", "").lower())
        return match[1] if match else ""

    @cached_property
    def read_timeout_s(self) -> float:
        """The longest silence that the client will bear. OpenAI's and Anthropic's SDKs state it."""
        with suppress(ValueError):
            if (seconds := float(self.headers.get("x-stainless-read-timeout", ""))) > 0:
                return seconds
        return math.inf

    async def run(self, handler: Callable[["Exchange"], Awaitable[Reason | None]]) -> None:
        """However the handler ends, the record is finished, and a client that is still there is told."""
        try:
            try:
                async with self._interruption:
                    self.record.cancel = lambda: self._interrupt(Reason.CANCELLED)
                    reason = await handler(self)
            finally:
                self._ending = True
                while self._watchers:  # each refers back to this, and would leave the request to the garbage collector
                    self._watchers.pop().cancel()
            self.record.finish(reason or Reason.STOP)
        except asyncio.CancelledError:
            # Serve cancels at a hang-up, sometimes before it has told us of one.
            self._finish(self._interrupted_for or Reason.CLIENT_DISCONNECTED)
            raise
        except RequestError as error:
            self._finish(error.reason, _loggable(error))
            await self._report(error)
        except Exception as error:
            if self._interrupted_for is not None:
                self._finish(self._interrupted_for)
                await self._report(self._explained(self._interrupted_for))
            else:
                logger.exception("%s met a fault in rayllm.", self.record.id)
                self.record.finish(Reason.REQUEST_FAILED, type(error).__name__)
                problem = f"The server met an internal error. Its log has the cause, under {self.record.id}."
                await self._report(RequestError(problem, Reason.REQUEST_FAILED))
        finally:
            self._queued = b""
            if self._blocked is not None:
                self._blocked.cancel()

    async def read_body(self) -> bytes:
        most = self._config.max_body_bytes
        too_large = RequestError(f"The body is over this server's limit of {most} bytes.", code="request_too_large")
        if self.headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise RequestError("A compressed body is not supported. Send plain JSON.", code="unsupported_encoding")
        if (declared := self.headers.get("content-length", "")).isdecimal() and int(declared) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(self._config.client_timeout_s):
                while True:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise RequestError("The client closed the connection.", Reason.CLIENT_DISCONNECTED)
                    body += message.get("body", b"")
                    if len(body) > most:
                        raise too_large
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            problem = f"The body did not arrive within {self._config.client_timeout_s:g} s."
            raise RequestError(problem, Reason.CLIENT_TOO_SLOW) from None
        if self._config.enable_log_requests:
            logger.info("%s sent %a", self.record.id, body[:_LOGGED_BYTES].decode(errors="replace"))
        self._watchers += (asyncio.create_task(self._await_hang_up()), asyncio.create_task(self._watch_timeouts()))
        return bytes(body)

    async def respond(
        self, body: bytes, status: int = 200, headers: _Headers = (), content_type: bytes = b"application/json"
    ) -> None:
        """Send a whole reply."""
        self.record.enter(Phase.REPLYING)
        await self._start(status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers])
        await self.end(body)

    def expect_stream(self) -> None:
        """From now on a long silence starts the stream, unless the request is still being checked."""
        self._streams = self.record.streams = True

    async def start_stream(self) -> None:
        if not self._started:
            await self._start(200, _EVENT_STREAM)

    def write_soon(self, data: bytes, batcher: WriteBatcher) -> None:
        """Not while it is `sending`. The data goes with the next batch, or before the next `write`."""
        if data and not self._queued:
            batcher.add(self._send_queued)
        self._queued += data

    async def write(self, data: bytes, more: bool = True) -> None:
        if self._blocked is not None:
            await asyncio.wait([self._blocked])
        data, self._queued = self._queued + data, b""
        self.sending, self._last_send_s = True, monotonic()
        if len(data) > _PIECE_BYTES:
            rest = memoryview(data)
            while len(rest) > _PIECE_BYTES:
                await self._send({"type": "http.response.body", "body": bytes(rest[:_PIECE_BYTES]), "more_body": True})
                self._unsent = rest = rest[_PIECE_BYTES:]
                self._last_send_s = monotonic()
            data = bytes(rest)
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self.sending, self._unsent = False, b""

    async def end(self, data: bytes) -> None:
        self._streams = False
        await self.write(data, more=False)
        self._ending = True  # `receive` now reports a disconnect, which is no hang-up

    def _send_queued(self) -> None:
        if not self._queued:
            return
        message = {"type": "http.response.body", "body": self._queued, "more_body": True}
        self._queued, self._last_send_s = b"", monotonic()
        try:
            if blocked := start_eagerly(self._send(message)):
                self.sending, self._blocked = True, blocked
                blocked.add_done_callback(self._unblocked)
        except Exception as error:
            self._lose(error)

    def _unblocked(self, blocked: asyncio.Future[None]) -> None:
        self.sending, self._blocked = False, None
        if not blocked.cancelled() and (error := blocked.exception()):
            self._lose(error)

    def _lose(self, error: BaseException) -> None:
        logger.debug("%s lost its connection.", self.record.id, exc_info=error)
        self._interrupt(Reason.CLIENT_DISCONNECTED)

    def _finish(self, reason: Reason, detail: str = "") -> None:
        """A proxy's death looks like a hang-up. Only the record waits to learn which it was: the work has stopped."""
        proxy_died = self.scope.get(PROXY_DIED)
        if reason is not Reason.CLIENT_DISCONNECTED or proxy_died is None or self.record.routine:
            self.record.finish(reason, detail)
            return

        async def finish() -> None:
            died = False
            try:
                died = await proxy_died()
            finally:
                self.record.finish(Reason.PROXY_LOST if died else reason, detail)

        self.record.stop_clock()
        _finishing.add(task := asyncio.create_task(finish()))  # Serve is about to cancel this one
        task.add_done_callback(_finishing.discard)

    async def _start(self, status: int, headers: _Headers) -> None:
        self._started = True
        ours, theirs = self.record.id, self._first_record.client_request_id
        # The second is Anthropic's.
        headers = [
            *headers,
            *self.reply_headers,
            (b"x-request-id", (theirs or ours).encode()),
            (b"request-id", ours.encode()),
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _report(self, error: RequestError) -> None:
        if error.reason is Reason.CLIENT_DISCONNECTED or (self._started and not self._streams):
            return  # the server closes the connection of a reply that is left incomplete
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(self._config.client_timeout_s):
                if self._started:
                    await self.end(bytes(self._unsent) + self.error_event(error))
                else:
                    headers = [*_advice(error), *self.error_headers]
                    await self.respond(encode(self.error_body(error)), status_of(error), headers)

    def _explained(self, reason: Reason) -> RequestError:
        if reason is Reason.CANCELLED:
            return RequestError(CANCELLED_BY_ADMIN, reason)
        return RequestError(f"The reply was left unread for {self._config.client_timeout_s:g} s.", reason)

    def _interrupt(self, reason: Reason) -> None:
        if self._interrupted_for is None and not self._ending:
            self._interrupted_for = reason
            self._interruption.reschedule(0)

    async def _await_hang_up(self) -> None:
        try:
            while (await self._receive())["type"] != "http.disconnect":
                pass
        except Exception as error:  # a connection that cannot be read is gone too
            self._lose(error)
        self._interrupt(Reason.CLIENT_DISCONNECTED)

    async def _watch_timeouts(self) -> None:
        timeout_s = self._config.client_timeout_s
        every_s = min(KEEP_ALIVE_S, max(self.read_timeout_s / 2, _MIN_KEEP_ALIVE_S))
        self._last_send_s = monotonic()
        while True:
            silence_s = monotonic() - self._last_send_s
            if self.sending:
                if silence_s >= timeout_s:
                    break
                await asyncio.sleep(min(timeout_s - silence_s, every_s))
            elif silence_s < every_s or not self._streams or self.record.phase is Phase.PREPARING:
                due_s = every_s - silence_s if silence_s < every_s else min(every_s, 1.0)
                await asyncio.sleep(min(due_s, timeout_s))
            elif not await self._keep_alive(timeout_s):
                break
        self._interrupt(Reason.CLIENT_TOO_SLOW)

    async def _keep_alive(self, timeout_s: float) -> bool:
        if self._queued:  # which ends the silence, and must go first: a keep-alive may be a numbered event
            self._send_queued()
            return True
        self._last_send_s = monotonic()
        try:
            async with asyncio.timeout(timeout_s):
                await self.start_stream()
                await self._send({"type": "http.response.body", "body": self.keep_alive(), "more_body": True})
        except TimeoutError:
            return False
        return True


def _advice(error: RequestError) -> _Headers:
    """The headers that tell a client whether, when and how to try again."""
    if error.reason is Reason.OVERLOADED or error.retry_after_s is not None:
        yield b"retry-after", b"%d" % max(math.ceil(error.retry_after_s or 1), 1)
    if error.reason is Reason.POISON_REQUEST or (error.reason is Reason.RATE_LIMITED and error.retry_after_s is None):
        yield b"x-should-retry", b"false"
    if error.reason is Reason.CLIENT_TOO_SLOW:
        yield b"connection", b"close"
    if error.code == "invalid_api_key":
        yield b"www-authenticate", b"Bearer"


def _loggable(error: RequestError) -> str:
    """What the log may say of an error. A message about a client's mistake can quote the client, so not that."""
    if error.reason is Reason.INVALID_REQUEST:
        field = _FIELD.match(error.param or "")
        return ", ".join(filter(None, (error.code, field and f"field {field[0]}")))
    if error.reason is Reason.CLIENT_DISCONNECTED:
        return ""
    return repr(error.message[:300])
