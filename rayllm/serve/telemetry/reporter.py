"""An ingress's client of the collector: it sends the event buffer's batches there, and readers' queries."""

import asyncio
import contextvars
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from rayllm.serve.lifecycle import repeat, wait_until
from rayllm.serve.rpc import ask
from rayllm.serve.telemetry.collector import FLUSH_WAIT_S, LISTEN_S, FlushId
from rayllm.telemetry.event_buffer import EventBatch, EventBuffer

_BATCH_DELAY_S = 0.2  # how late the collector hears of a request, unless it asks
_RETRY_S = 0.5
_REST_EACH_S = 2e-4  # after a batch, for each request in it, so that eager readers cannot take the loop from streams
_ANSWER_S = FLUSH_WAIT_S + 2


class TelemetryReporter:
    def __init__(self, ingress: str, events: EventBuffer, collector: DeploymentHandle[Any]) -> None:
        self._ingress = ingress
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._events = events
        self._collector = collector
        self._heard: FlushId | None = None
        self._flush_requested = asyncio.Event()
        self._woken = asyncio.Event()
        events.wake = self._woken.set
        self._unsent: tuple[EventBatch, FlushId | None] | None = None
        self._tasks = [repeat(self._listen, 0), repeat(self._deliver, 0.01)]

    async def ask(self, method: str, *args: object, timeout_s: float = _ANSWER_S) -> Any:
        """The collector's answer, or None if it is down."""
        return await ask(getattr(self._collector, method).remote(*args), timeout_s)

    async def ask_store(self, method: str, *args: object, timeout_s: float) -> Any:
        """Likewise, of the response store."""
        # Calls from one context would share an id, by which Serve's router tells calls apart.
        response = contextvars.Context().run(
            self._collector.responses.remote, self._ingress, self._actor, method, *args
        )
        return await ask(response, timeout_s)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._unsent and not await self._send(timeout_s=1):
            return  # a later batch would make the collector forget requests whose ends were in this one
        self._unsent = self._events.batch(complete=True), None
        if await self._send(timeout_s=1):
            await self.ask("deregister", self._ingress, timeout_s=1)

    async def _listen(self) -> None:
        flush_id, cancelled = await self.ask("listen", self._heard, timeout_s=LISTEN_S + 2) or (None, ())
        self._events.cancel(cancelled)
        if flush_id is None:
            await asyncio.sleep(_RETRY_S)
        elif flush_id != self._heard:
            self._heard = flush_id
            self._flush_requested.set()
            self._woken.set()

    async def _deliver(self) -> None:
        if self._unsent is None:
            if self._events.empty and not self._flush_requested.is_set():
                self._woken.clear()
                await self._woken.wait()
            await wait_until(self._flush_requested.is_set, self._flush_requested, _BATCH_DELAY_S)
            flushing = self._flush_requested.is_set()
            if not flushing and not self._events.has_updates:
                return
            self._flush_requested.clear()
            self._unsent = self._events.batch(complete=flushing), self._heard if flushing else None
        rest_s = min(len(self._unsent[0].open) * _REST_EACH_S, _RETRY_S)
        await asyncio.sleep(rest_s if await self._send(_ANSWER_S) else _RETRY_S)

    async def _send(self, timeout_s: float) -> bool:
        """A batch that may or may not have arrived is kept as it is, for the collector to know it again."""
        assert self._unsent is not None
        if await self.ask("report", self._ingress, self._actor, *self._unsent, timeout_s=timeout_s):
            self._unsent = None
        return self._unsent is None
